"""`python -m vllm_harness.cli`."""

from vllm_harness.cli.main import main

main()
