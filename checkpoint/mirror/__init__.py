"""A second home for a run's checkpoints, on another disk or in object storage. fsspec is imported only for a URL."""
