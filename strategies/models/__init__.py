"""Cases for every architecture that a target registers."""
