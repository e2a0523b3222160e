"""Collectives between the ranks of a parallel engine."""
