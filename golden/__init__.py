"""Pinned regressions, one TOML file each, and the list of known findings."""
