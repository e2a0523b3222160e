"""The suites. Each is the package of that name under `suites`."""

SEARCH_SUITES = ("config", "kernels", "speculative")
ALL_SUITES = ("golden", *SEARCH_SUITES)
