"""Many faults in one overlay, each switched on by a file, so that one worker can try them all."""

import contextlib


class Switches:
    def __init__(self, folder):
        self._folder = folder

    def condition(self, name):
        """An expression to put into vLLM."""
        return f"__import__('os').path.exists({str(self._folder / str(name))!r})"

    @contextlib.contextmanager
    def on(self, name):
        (file := self._folder / str(name)).touch()
        try:
            yield
        finally:
            file.unlink()
