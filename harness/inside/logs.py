"""What vLLM logs during a case."""

from __future__ import annotations

import contextlib
import logging
import traceback
import warnings
from collections.abc import Iterator


def _text(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except (TypeError, ValueError):  # arguments that do not fit the format; logging survives that too
        return str(record.msg)


def _is_importing() -> bool:
    return any(frame.f_code.co_name == "_load_unlocked" for frame, _ in traceback.walk_stack(None))


@contextlib.contextmanager
def captured_warnings(informed: list[str] | None = None) -> Iterator[list[str]]:
    """Yields a list that fills with vLLM's warnings. Its INFO lines go to `informed`, if given."""
    warned: list[str] = []
    call_handlers = logging.Logger.callHandlers

    # Not a handler, because vLLM replaces its handlers whenever an engine starts.
    def collect(logger: logging.Logger, record: logging.LogRecord) -> None:
        if _is_importing():  # it is logged for whichever case comes first, and is about none of them
            return
        lines = warned if record.levelno >= logging.WARNING else informed
        if (
            record.name.partition(".")[0] == "vllm"
            and lines is not None
            and (text := _text(record)) not in lines
        ):
            lines.append(text)

    logging.Logger.callHandlers = collect  # type: ignore[method-assign, assignment]
    try:
        with warnings.catch_warnings(record=True) as raised:
            warnings.filterwarnings("always", module=r"vllm\.")
            try:
                yield warned
            finally:
                warned += dict.fromkeys(str(item.message) for item in raised if "/vllm/" in item.filename)
    finally:
        logging.Logger.callHandlers = call_handlers  # type: ignore[method-assign]
