"""What can be wrong with how vLLM takes a command."""
