"""The `tests` suite: the tree's own tests, on the software GPU."""
