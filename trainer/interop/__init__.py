"""For scripts and checkpoints that come from the Trainer of PaddleNLP."""
