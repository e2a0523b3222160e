"""What runs inside each Python process of a command that `vllm-harness exec` has started."""
