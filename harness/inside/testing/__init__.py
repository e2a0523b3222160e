"""Runs a tree's own tests for the gate, in forks of one process that has paid for the imports."""
