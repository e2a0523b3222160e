"""CUDA's error codes, and the last error."""

from __future__ import annotations

import ctypes

from vllm_harness.gpu import memory
from vllm_harness.gpu.cuda.stand_ins import NO_STAND_IN, Function, Native, low, put

INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONFIGURATION, ASSERT, NOT_SUPPORTED = 1, 2, 9, 710, 801
NOT_WHILE_CAPTURING, UNJOINED, CAPTURED_EVENT = 900, 904, 907
NO_STAND_IN_TEXT = "the software GPU has no stand-in for this call"
_TEXTS = {
    code: ctypes.create_string_buffer(text.encode())
    for code, text in {
        0: "no error",
        INVALID_VALUE: "invalid argument",
        OUT_OF_MEMORY: "out of memory",
        INVALID_CONFIGURATION: "invalid configuration argument",
        ASSERT: "device-side assert triggered",
        NOT_WHILE_CAPTURING: "operation not permitted when stream is capturing",
        UNJOINED: "capturing stream has unjoined work",
        CAPTURED_EVENT: "operation not permitted on an event last recorded in a capturing stream",
        NO_STAND_IN: NO_STAND_IN_TEXT,
    }.items()
}
memory.keep_for_ever(_TEXTS)
_last_error = ctypes.c_int()


def failed(code: int) -> int:
    _last_error.value = code
    return code


def _text(code: int) -> int:
    return ctypes.addressof(_TEXTS.get(low(code), _TEXTS[NO_STAND_IN]))


FUNCTIONS: dict[str, Function] = {
    "cudaGetLastError": Native(returns=_last_error, clears=True),
    "cudaPeekAtLastError": Native(returns=_last_error),
    **dict.fromkeys(("cudaGetErrorString", "cudaGetErrorName"), _text),
    **dict.fromkeys(
        ("cuGetErrorString", "cuGetErrorName"), lambda code, answer: put(answer, _text(code), ctypes.c_void_p)
    ),
}
