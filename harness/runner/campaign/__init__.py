"""What a search keeps between runs, and how the results of several runs add up."""
