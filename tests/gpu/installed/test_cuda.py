"""The stand-ins for CUDA's runtime and driver are as strict as the real ones."""

import contextlib
import ctypes

import pytest
import torch

from vllm_harness.gpu import installed

RUNTIME, DRIVER = ctypes.CDLL("libcudart.so"), ctypes.CDLL("libcuda.so.1")
Word = ctypes.c_uint64


@pytest.fixture(autouse=True)
def log():
    with installed().mode("values", sanitize=True) as log:
        yield log


def call(function, *words):
    return function(*(Word(word) if isinstance(word, int) else word for word in words))


def test_an_unknown_call_fails_and_is_named(log):
    assert RUNTIME.cudaIpcGetMemHandle(None, None) != 0
    assert log.unsupported == {"the call cudaIpcGetMemHandle"}


def test_a_launch_outside_any_operator_is_unsupported(log):
    configuration = (ctypes.c_uint * 16)(1, 1, 1, 32, 1, 1)
    assert DRIVER.cuLaunchKernelEx(configuration) == 0
    assert ["a CUDA kernel that test_a_launch" in what for what in log.unsupported] == [True]
    configuration[3] = 2048
    assert DRIVER.cuLaunchKernelEx(configuration) == RUNTIME.cudaGetLastError() != 0


def test_rows_and_batches_are_copied():
    source, target = (
        torch.arange(12, device="cuda").view(3, 4),
        torch.zeros(3, 2, dtype=torch.int64, device="cuda"),
    )
    call(RUNTIME.cudaMemcpy2DAsync, target.data_ptr(), 16, source.data_ptr(), 32, 16, 3, 4, 0)
    assert target.tolist() == [[0, 1], [4, 5], [8, 9]]
    lists = (
        [target[row].data_ptr() for row in (0, 2)],
        [source[row, 2].data_ptr() for row in (2, 0)],
        [16, 8],
    )
    call(DRIVER.cuMemcpyBatchAsync, *((Word * 2)(*words) for words in lists), 2)
    assert target.tolist() == [[10, 11], [4, 5], [2, 9]]


def test_memory_that_is_not_mapped_faults(log):
    granule, start = 2 << 20, Word()
    call(DRIVER.cuMemAddressReserve, ctypes.byref(start), 2 * granule)
    call(DRIVER.cuMemMap, start, granule)
    call(RUNTIME.cudaMemset, start, 1, granule)
    assert log.faults == []
    call(RUNTIME.cudaMemset, start.value + granule, 1, 8)
    assert [fault["argument"] for fault in log.faults] == ["memory that is not mapped"]


@contextlib.contextmanager
def captured():
    try:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph
    finally:
        RUNTIME.cudaGetLastError()
        torch.cuda.set_stream(torch.cuda.default_stream())


@pytest.mark.parametrize(
    "job",
    [
        lambda earlier: earlier.synchronize(),
        lambda earlier: earlier.query(),
        lambda _: torch.cuda.current_stream().record_event().synchronize(),
        lambda _: torch.cuda.current_stream().query(),
        lambda _: torch.cuda.current_stream().synchronize(),
        lambda _: torch.cuda.synchronize(),
        lambda _: torch.cuda.check_error(call(RUNTIME.cudaMalloc, ctypes.byref(Word()), 256)),
    ],
)
def test_what_waits_or_allocates_fails_only_during_capture(job):
    earlier = torch.cuda.current_stream().record_event()
    job(earlier)
    with pytest.raises(RuntimeError, match="operation not permitted"), captured():
        job(earlier)


def count_on_a_side_stream(*, forks, joins):
    counts, side = torch.zeros(2, device="cuda"), torch.cuda.Stream()
    with captured() as graph:
        counts[0] += 1
        if forks:
            side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            counts[1:].add_(1)
        if joins:
            torch.cuda.current_stream().wait_stream(side)
    for _ in range(3):
        graph.replay()
    return counts.tolist()


def test_a_forked_stream_is_replayed():
    assert count_on_a_side_stream(forks=True, joins=True) == [3, 3]


def test_a_stream_that_was_not_forked_runs_once():
    assert count_on_a_side_stream(forks=False, joins=False) == [3, 1]


def test_a_stream_that_is_never_joined_fails_the_capture():
    with pytest.raises(RuntimeError, match="unjoined"):
        count_on_a_side_stream(forks=True, joins=False)
