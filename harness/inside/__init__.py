"""Code that runs under the target's interpreter. It may import only what vLLM installs."""
