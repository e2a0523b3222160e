"""Follows a change to the source: which cases reach it, and which of its statements they ran."""
