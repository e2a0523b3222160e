"""What to try: case types, GPU and model profiles, and Hypothesis strategies."""
