"""The `models` suite."""
