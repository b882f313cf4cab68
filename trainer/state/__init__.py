"""One small adapter for each thing that is saved. Only this package touches the private parts of Paddle."""
