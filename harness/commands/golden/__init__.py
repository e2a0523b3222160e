"""Adding, proving and exporting goldens."""
