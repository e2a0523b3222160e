"""What a target and its transformers know about architectures."""
