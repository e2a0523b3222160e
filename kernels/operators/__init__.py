"""vLLM's operators other than attention: for each, how it is called and what it should give."""
