"""What is learned from vLLM's source and history: what a change edits, what uses that, and what it undoes."""
