"""Look into runs and checkpoints, on disk or in a mirror, and make new models from them."""
