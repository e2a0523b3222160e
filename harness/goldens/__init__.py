"""Goldens: their format, and how they are judged."""
