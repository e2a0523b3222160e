"""The suites. To add one, name it here, and write `NameSuite` in `suites/name/plan.py`."""

SEARCH_SUITES = ("config", "kernels", "speculative", "scheduler", "models")
ALL_SUITES = ("golden", *SEARCH_SUITES)
