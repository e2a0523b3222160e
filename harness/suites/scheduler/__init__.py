"""The scheduler and the KV cache managers against a shadow of the cache."""
