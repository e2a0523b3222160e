"""`vllm serve` commands."""
