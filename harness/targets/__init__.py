"""The vLLM under test: a release, an environment or a source tree."""
