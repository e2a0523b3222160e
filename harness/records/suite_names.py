"""The suites. To add one, name it here, and write `NameSuite` in `suites/name/plan.py`."""

SEARCH_SUITES = ("config", "kernels", "speculative", "scheduler", "models")
CHANGE_SUITES = ("history", "tests")  # of `check --since` alone, and with no cases for workers
ALL_SUITES = ("golden", *SEARCH_SUITES)
