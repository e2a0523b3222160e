"""The error that ends a command with exit status 2."""


class HarnessError(Exception):
    """The harness cannot do the job. The message is for the user, and is shown with no traceback."""
