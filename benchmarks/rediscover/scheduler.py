"""Scheduler bugs that vLLM shipped and later fixed."""

from bug import Bug

BUGS = [Bug("47272", "scheduler", r"never ends.*\[full layers(, \w+=\d+)*: ", "0.26.0", "0.29.0")]
