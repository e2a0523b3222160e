"""The functions that a bug report's script calls. reports/standalone.py copies them into it."""
