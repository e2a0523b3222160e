"""Renderings of a run. They only consume events and results."""
