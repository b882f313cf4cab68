"""From a configuration to a model, data, a loss and metrics. Paddle is imported once the input is checked."""
