"""A property-based test and regression harness for vLLM."""
