"""The configuration schema, and how files and flags become it."""
