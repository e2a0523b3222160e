"""Small functions that say whether an outcome is wrong."""
