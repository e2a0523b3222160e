"""Runs cases, and turns what oracles see into shrunk, confirmed findings."""
