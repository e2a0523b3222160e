"""Validation never fails open, and says no with a message that helps."""
