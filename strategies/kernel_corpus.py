"""A released import path."""

from vllm_harness.strategies.kernel.corpus import main

__all__ = ["main"]

if __name__ == "__main__":
    main()
