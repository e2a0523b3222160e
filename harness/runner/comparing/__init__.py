"""Runs the same cases on two targets, and finds where their behaviour parts."""
