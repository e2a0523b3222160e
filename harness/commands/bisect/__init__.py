"""Finds the first target at which a saved case changes."""
