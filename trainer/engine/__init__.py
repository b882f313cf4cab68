"""The parts that the Trainer wires together: the update, evaluation, saving, resuming and rollback."""
