"""Traces of what clients and hardware do to a scheduler."""
