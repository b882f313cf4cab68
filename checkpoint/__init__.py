"""What a checkpoint is and how it reaches storage. This package knows arrays and JSON, and nothing of Paddle."""
