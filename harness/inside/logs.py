"""What vLLM logs during a case."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterator


class _Collector(logging.Handler):
    def __init__(self, warned: list[str], informed: list[str] | None) -> None:
        super().__init__()
        self.warned, self.informed = warned, informed

    def emit(self, record: logging.LogRecord) -> None:
        lines = self.warned if record.levelno >= logging.WARNING else self.informed
        if lines is None:
            return
        try:
            text = record.getMessage()
        except (TypeError, ValueError):  # arguments that do not fit the format; logging survives that too
            text = str(record.msg)
        if text not in lines:
            lines.append(text)


@contextlib.contextmanager
def captured_warnings(informed: list[str] | None = None) -> Iterator[list[str]]:
    """Yields a list that fills with vLLM's warnings. Its INFO lines go to `informed`, if given."""
    warned: list[str] = []
    logger = logging.getLogger("vllm")
    before = logger.handlers
    logger.handlers = [_Collector(warned, informed)]
    try:
        with warnings.catch_warnings(record=True) as raised:
            warnings.filterwarnings("always", module=r"vllm\.")
            try:
                yield warned
            finally:
                warned += dict.fromkeys(str(item.message) for item in raised if "/vllm/" in item.filename)
    finally:
        logger.handlers = before
