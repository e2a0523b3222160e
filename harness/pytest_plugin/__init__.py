"""The pytest plugin. `hooks` is its entry point, and imports the rest only when it is used."""
