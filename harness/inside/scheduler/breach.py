"""How a broken promise ends a trace."""

from __future__ import annotations

from vllm_harness.records.facts.scheduler import Breach, Promise


class Broken(BaseException):
    """Not an Exception, so that vLLM's handlers let it through."""

    def __init__(self, promise: Promise, cause: str, detail: str, condition: str = "") -> None:
        self.breach = Breach(promise=promise, cause=cause, message=f"{cause}: {detail}", condition=condition)
