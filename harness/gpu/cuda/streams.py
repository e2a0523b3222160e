"""Streams, events and graphs.

Work runs as it is launched, so streams matter only during graph capture. A capture begins on one stream.
Another stream joins it by waiting for one of its events, and the first must wait for that stream in turn
before the end. Work on any other stream runs once, and is no part of the graph.
"""

from __future__ import annotations

import ctypes
import itertools
import threading
import traceback

from vllm_harness.gpu import memory
from vllm_harness.gpu.cuda import status
from vllm_harness.gpu.cuda.stand_ins import NO_STAND_IN, SUCCESS, Function, Native, Switched, low, put, switch
from vllm_harness.gpu.device import DEVICE, Capture, Work
from vllm_harness.gpu.errors import Unsupported, is_passing_on

_RELAXED, _EXTERNAL = 2, 1  # a mode of capture, and a flag of an event
_handles = itertools.count(memory.START + 16, 16)
_graphs: dict[int, list[Work]] = {}
_captured_events: dict[int, tuple[Capture, dict[int, int]]] = {}  # each with its stream's clock


def new_handle(answer: int) -> int:
    put(answer, handle := next(_handles), ctypes.c_void_p)
    return handle


def give_handle(answer: int) -> None:
    new_handle(answer)


def refuse_if_capturing() -> int:
    """Return the error of a call that CUDA takes for unsafe while this thread captures a graph, or 0."""
    is_strict = any(item.strict_thread == threading.get_ident() for item in DEVICE.captures.values())
    if is_strict and not DEVICE.thread.capture_is_relaxed:
        return status.failed(status.NOT_WHILE_CAPTURING)
    return 0


def _exchange_mode(mode: int) -> None:
    wanted = ctypes.c_int.from_address(mode).value
    put(mode, _RELAXED * DEVICE.thread.capture_is_relaxed)
    DEVICE.thread.capture_is_relaxed = wanted == _RELAXED


def _wait_for_stream(stream: int) -> int:
    """torch 2.13 waits for the default stream as each capture begins."""
    if stream in DEVICE.captures:
        return status.failed(status.NOT_WHILE_CAPTURING)
    return refuse_if_capturing() if stream else 0


def _wait_for_event(event: int) -> int:
    return status.failed(status.CAPTURED_EVENT) if event in _captured_events else refuse_if_capturing()


def _record(event: int, stream: int, flags: int) -> None:
    _captured_events.pop(event, None)
    if (capture := DEVICE.captures.get(stream)) and not flags & _EXTERNAL:
        _captured_events[event] = capture, dict(capture.clocks[stream])


def _make_stream_wait(stream: int, event: int) -> None:
    if event in _captured_events:
        capture, seen = _captured_events[event]
        DEVICE.captures[stream] = capture
        clock = capture.clocks.setdefault(stream, {})
        clock |= {other: max(count, clock.get(other, 0)) for other, count in seen.items()}


def _begin_capture(stream: int, mode: int) -> int:
    if not stream or stream in DEVICE.captures:
        return status.failed(status.NOT_WHILE_CAPTURING)
    thread = None if low(mode) == _RELAXED else threading.get_ident()
    DEVICE.captures[stream] = Capture(new_handle(0), stream, thread, clocks={stream: {}})
    switch(capturing=True)
    return 0


def _end_capture(stream: int, answer: int) -> int:
    capture = DEVICE.captures.get(stream)
    if capture is None or capture.origin != stream:
        return status.failed(status.INVALID_VALUE)
    for member in capture.clocks:
        del DEVICE.captures[member]
    for event in [event for event, (owner, _) in _captured_events.items() if owner is capture]:
        del _captured_events[event]
    switch(capturing=bool(DEVICE.captures))
    awaited = capture.clocks[stream]
    if any(clock.get(member, 0) > awaited.get(member, 0) for member, clock in capture.clocks.items()):
        return status.failed(status.UNJOINED)
    _graphs[capture.handle] = capture.work
    put(answer, capture.handle, ctypes.c_void_p)
    return 0


def _is_capturing(stream: int, answer: int) -> None:
    put(answer, stream in DEVICE.captures)


def _describe_capture(stream: int, answer: int, number: int) -> None:
    _is_capturing(stream, answer)
    if capture := DEVICE.captures.get(stream):
        put(number, capture.handle, ctypes.c_int64)


def _replay(graph: int, stream: int) -> int:
    if DEVICE.mode == "values" and not DEVICE.values:  # a rehearsal, whose inputs were not computed
        return 0
    DEVICE.note_launch(stream)
    try:
        with DEVICE.around_replay():
            for work in _graphs[graph]:
                DEVICE.do(work, stream)
    except Unsupported:  # the log has the reason
        return NO_STAND_IN
    except Exception as error:
        *_, (innermost, _) = traceback.walk_tb(error.__traceback__)
        if not is_passing_on(innermost.f_code):
            raise
        return status.failed(status.ASSERT)
    return 0


_NOT_CAPTURING = Native({1: ctypes.c_int(0)})
_SHARED: dict[str, Function] = {
    **dict.fromkeys(("StreamCreate", "StreamCreateWithFlags", "StreamCreateWithPriority"), give_handle),
    **dict.fromkeys(("EventCreate", "EventCreateWithFlags"), give_handle),
    **dict.fromkeys(("StreamSynchronize", "StreamQuery"), Switched(SUCCESS, _wait_for_stream)),
    **dict.fromkeys(("EventSynchronize", "EventQuery"), Switched(SUCCESS, _wait_for_event)),
    **dict.fromkeys(("StreamGetPriority", "StreamGetFlags"), Native({1: ctypes.c_int(0)})),
    **dict.fromkeys(
        ("GraphInstantiate", "GraphInstantiateWithFlags"),
        lambda answer, graph: put(answer, graph, ctypes.c_void_p),
    ),
    "EventElapsedTime": lambda answer: put(answer, 1.0, ctypes.c_float),
    "EventRecord": Switched(SUCCESS, lambda event, stream: _record(event, stream, 0)),
    "EventRecordWithFlags": Switched(SUCCESS, _record),
    "StreamWaitEvent": Switched(SUCCESS, _make_stream_wait),
    "StreamIsCapturing": Switched(_NOT_CAPTURING, _is_capturing),
    "StreamGetCaptureInfo": Switched(_NOT_CAPTURING, _describe_capture),
    "ThreadExchangeStreamCaptureMode": _exchange_mode,
    "StreamBeginCapture": _begin_capture,
    "StreamEndCapture": _end_capture,
    "GraphGetNodes": Native({2: ctypes.c_int64(1)}),
    "GraphLaunch": _replay,
}
FUNCTIONS: dict[str, Function] = {
    **{prefix + name: function for name, function in _SHARED.items() for prefix in ("cuda", "cu")},
    **dict.fromkeys(
        ("cudaDeviceSynchronize", "cuCtxSynchronize"),
        Switched(SUCCESS, lambda: status.failed(status.NOT_WHILE_CAPTURING)),
    ),
}
