"""The config, build and compile stages, on a simulated GPU."""
