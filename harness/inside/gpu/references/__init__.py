"""What each compiled operator computes, from the arguments that it was really given."""

from __future__ import annotations

from typing import Any

from vllm_harness.inside.gpu.device import DEVICE


def compute(name: str, arguments: dict[str, Any], result: Any) -> None:
    DEVICE.not_computed.add(name)


def passing_on_to_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    try:
        return func(*args, **kwargs)
    except (NotImplementedError, RuntimeError) as error:
        if "not implemented for" not in str(error) and "'CPU' backend" not in str(error):
            raise
    DEVICE.not_computed.add(func.name())
    return None
