"""Triton kernels get the arithmetic and the limits of a GPU, and their races are seen."""

import pytest
import torch
import triton
import triton.language as tl

from vllm_harness.gpu import installed


@pytest.fixture(autouse=True)
def log():
    with installed().mode("values", sanitize=True) as log:
        yield log


@triton.jit
def shift(values, others, count, OFFSET: tl.constexpr, ATOMIC: tl.constexpr):
    own = tl.program_id(0)
    if ATOMIC:
        tl.atomic_add(count, 1)
    tl.store(values + own, tl.load(others + (own + OFFSET) % 4) + 1)


@pytest.mark.parametrize("atomic", [False, True])  # one whose result is not used orders nothing
@pytest.mark.parametrize(
    ("offset", "in_place", "races"), [(1, True, 1), (3, True, 1), (0, True, 0), (1, False, 0)]
)
def test_a_read_races_with_another_programs_write(log, offset, in_place, races, atomic):
    values, count = torch.zeros(4, device="cuda"), torch.zeros(1, device="cuda")
    shift[(4,)](values, values if in_place else values.clone(), count, offset, atomic)
    assert {fault["kind"] for fault in log.faults} == ({"race"} if races else set())


@triton.jit
def reads_and_drops(values, keep):
    own = tl.program_id(0)
    tl.store(values + own, tl.where(own == keep, tl.load(values).to(tl.float64), 5.0))


def test_a_read_whose_value_is_dropped_is_no_race(log):
    reads_and_drops[(4,)](torch.ones(4, device="cuda"), 9)
    assert log.faults == []


@triton.jit
def sum_at_the_end(parts, count, total):
    tl.store(parts + tl.program_id(0), 2.0)
    if tl.atomic_add(count, 1) == 3:
        tl.store(total, tl.sum(tl.load(parts + tl.arange(0, 4))))


def test_what_follows_an_atomic_is_no_race(log):
    parts, count, total = (torch.zeros(size, device="cuda") for size in (4, 1, 1))
    sum_at_the_end[(4,)](parts, count, total)
    assert (total.item(), log.faults) == (8, [])


def test_a_block_has_at_most_32_warps():
    arguments = [torch.zeros(4, device="cuda") for _ in range(3)]
    shift[(1,)](*arguments, 0, False, num_warps=32)
    with pytest.raises(triton.runtime.OutOfResources, match="2,048 threads"):
        shift[(1,)](*arguments, 0, False, num_warps=64)


@triton.jit
def square(values, PRECISION: tl.constexpr):
    places = values + 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)
    tl.store(places, tl.dot(tl.load(places), tl.load(places), input_precision=PRECISION))


@pytest.mark.parametrize(("precision", "wanted"), [(None, 1.0), ("ieee", 1 + 2**-12)])
def test_a_float32_product_is_tf32_by_default(precision, wanted):
    square[(1,)](values := torch.eye(16, device="cuda") * (1 + 2**-13), precision)
    assert values[0, 0].item() == wanted


@triton.jit
def convert(floats, integers):
    tl.store(floats, tl.load(floats).to(tl.float16, fp_downcast_rounding="rtz").to(tl.float32))
    tl.store(floats + 1, tl.clamp(tl.load(floats + 1), 0.0, 1.0, propagate_nan=tl.PropagateNan.ALL))
    tl.store(floats + 2, tl.clamp(tl.load(floats + 2), 0.0, 1.0))
    tl.store(integers, 7 // tl.load(integers))
    for at in tl.static_range(1, 3):
        tl.store(integers + at, tl.load(floats + 2 + at).to(tl.int8))


def test_rounding_nan_and_what_is_undefined():
    floats = torch.tensor([-2 + 2**-12, torch.nan, torch.nan, 300.0, -127.9], device="cuda")
    convert[(1,)](floats, integers := torch.zeros(3, dtype=torch.int32, device="cuda"))
    assert (floats[0].item(), bool(floats[1].isnan()), floats[2].item()) == (-2 + 2**-10, True, 0)
    assert integers.tolist() == [0x5A5A5A5A, 0x5A, -127]
