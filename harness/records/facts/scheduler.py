"""The facts of a trace."""

from typing import Literal, TypedDict

Promise = Literal["reads", "writes", "protocol", "limits", "answers", "ends", "frees"]
OPTION_MISSING = "this release lacks an option"


class Breach(TypedDict):
    promise: Promise
    cause: str  # free of values
    message: str
    condition: str  # for a hang, the source of the test that holds the request back


class Lines(TypedDict):
    """Sets of line numbers, as the bits of a number in hexadecimal."""

    statements: str  # in functions
    run: str


class TraceFacts(TypedDict):
    """Of a trace whose engine started."""

    breach: Breach | None  # the first, which ends the trace
    blocks: int
    counts: dict[str, int]  # steps, preemptions, prefix hits and the like
    lines: dict[str, Lines]  # by file
