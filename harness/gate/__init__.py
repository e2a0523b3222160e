"""What `check` and `replay` do with goldens and findings together."""
