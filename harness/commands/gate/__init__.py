"""The gate: `check --since` and `diff`."""
