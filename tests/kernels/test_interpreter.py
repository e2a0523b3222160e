"""The interpreter computes what a GPU would, and stops at an access that a GPU would let through."""

import inspect
import math
import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from vllm_harness.errors import HarnessError
from vllm_harness.kernels import interpreter
from vllm_harness.kernels.interpreter import probes, selftest
from vllm_harness.kernels.memory import bits

NARROW = [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2]
NARROW += [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
DOUBLE = tl.constexpr(2)


@pytest.fixture(autouse=True)
def installed():
    interpreter.install()


def cast(source, dtype):
    size = triton.next_power_of_2(len(source))
    padded, target = source.new_empty(size), torch.empty(size, dtype=dtype)
    bits(padded)[: len(source)] = bits(source)
    probes.cast[(1,)](padded, target, size)
    return target[: len(source)]


def every_pattern(dtype):
    width = 8 * dtype.itemsize
    return torch.arange(2**width).to(getattr(torch, f"int{width}")).view(dtype)


def assert_same(actual, expected):
    """Bit for bit, except that any NaN will do for a NaN."""
    numbers = ~expected.float().isnan()
    assert actual.float().isnan().equal(~numbers)
    assert bits(actual)[numbers].equal(bits(expected)[numbers])


def as_a_gpu_rounds(numbers, dtype):
    limit = torch.finfo(dtype).max
    return (numbers.float().clamp(-limit, limit) if dtype.itemsize == 1 else numbers.float()).to(dtype)


@pytest.mark.parametrize("target", [torch.float32, *NARROW], ids=str)
@pytest.mark.parametrize("source", NARROW, ids=str)
def test_every_bit_pattern_casts_as_in_torch(source, target):
    patterns = every_pattern(source)
    assert_same(cast(patterns, target), patterns if source == target else as_a_gpu_rounds(patterns, target))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_float32_rounds_as_in_torch_on_and_beside_every_tie(dtype):
    values = every_pattern(dtype).double()
    values = values[values.isfinite()].unique()
    ties = ((values[:-1] + values[1:]) / 2).float()
    numbers = torch.cat([ties, ties.nextafter(ties + math.inf), ties.nextafter(ties - math.inf)])
    assert_same(cast(numbers, dtype), as_a_gpu_rounds(numbers, dtype))


def test_a_float_that_does_not_fit_an_integer_saturates():
    numbers = torch.tensor([1e10, -1e10, math.nan, -2.7])
    assert cast(numbers, torch.int32).tolist() == [2**31 - 1, -(2**31), 0, -2]


@triton.jit
def _toward_zero(source, target):
    tl.store(target, tl.load(source).to(target.dtype.element_ty, fp_downcast_rounding="rtz"))


@pytest.mark.parametrize("dtype", NARROW[:4], ids=str)
def test_rounding_toward_zero(dtype):
    target = torch.empty(1, dtype=dtype)
    _toward_zero[(1,)](torch.tensor([-1.99999]), target)
    assert target.item() == -2 + torch.finfo(dtype).eps


def test_the_self_test_passes():
    interpreter.self_test()


def test_the_self_test_refuses_a_broken_interpreter(monkeypatch):
    monkeypatch.setattr(libdevice, "log1p", lambda x: tl.log(1 + x))
    with pytest.raises(HarnessError, match=r"cannot judge kernels; it gets these wrong: libdevice$"):
        interpreter.self_test()


def test_the_stock_interpreter_fails_every_check_of_the_self_test(tmp_path):
    code = "from vllm_harness.kernels.interpreter import self_test; self_test()"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert [subject for subject in selftest.CHECKS if subject not in result.stderr] == []


@triton.jit
def _touch(data, offset, wanted, ACCESS: tl.constexpr):
    lanes = tl.arange(0, 4)
    pointers = data + offset + lanes
    if ACCESS == "load":
        tl.load(pointers, mask=lanes < wanted)
    elif ACCESS == "store":
        tl.store(pointers, 1, mask=lanes < wanted)
    elif ACCESS == "atomic":
        tl.atomic_add(pointers, 1, mask=lanes < wanted)
    elif ACCESS == "scalar":
        tl.load(data + offset + 3)
    else:
        tl.load(pointers.to(tl.pointer_type(tl.int64)), mask=lanes < wanted)


@pytest.mark.parametrize("access", ["load", "store", "atomic", "scalar", "reinterpreted"])
@pytest.mark.parametrize("offset", [5, -4, 2**40])
def test_an_access_out_of_bounds_names_its_line_and_argument(access, offset):
    data = torch.zeros(8, dtype=torch.int32)
    with pytest.raises(interpreter.OutOfBounds) as caught:
        _touch[(1,)](data, offset, 4, access)
    lines, first = inspect.getsourcelines(_touch.fn)
    assert f"tl.{caught.value.access}" in lines[caught.value.line - first]
    assert (caught.value.file, caught.value.function, caught.value.argument) == (__file__, "_touch", "data")
    assert not data.any()


@pytest.mark.parametrize("access", ["load", "store", "atomic"])
def test_masked_lanes_may_point_anywhere(access):
    data = torch.zeros(8, dtype=torch.int32)
    _touch[(1,)](data, 5, 3, access)
    _touch[(1,)](data, 2**40, 0, access)
    assert data.sum() == (0 if access == "load" else 3)


def test_without_bounds_checks_results_are_the_same():
    interpreter.install(bounds_checks=False)
    interpreter.self_test()


@triton.jit
def _affine(a, b, c, d):
    return a * c, b * c + d


@triton.jit
def _larger(a, b):
    if a > b:
        return a
    return b


@triton.jit
def _collectives(source, target):
    lanes = tl.arange(0, 8)
    x = tl.load(source + lanes)
    tl.store(target + lanes, tl.sort(x))
    tl.store(target + 8 + lanes, tl.cumsum(x, 0, reverse=True))
    tl.store(target + 16 + lanes, tl.associative_scan((x, x), 0, _affine)[1])
    tl.store(target + 24, x.argmax(0))
    tl.store(target + 25, tl.reduce(x, 0, _larger))
    tl.store(target + 26 + tl.arange(0, 2), tl.sum(x.reshape(4, 2).T, 1))


def test_reductions_and_scans():
    source, target = torch.tensor([2.0, -1, 3, 1, 3, -2, 1, 2]), torch.zeros(28)
    _collectives[(1,)](source, target)
    recurrence = [2.0, -3, -6, -5, -12, 22, 23, 48]
    sums = source.flip(0).cumsum(0).flip(0).tolist()
    assert target.tolist() == [*sorted(source.tolist()), *sums, *recurrence, 2, 3, 9, 0]


@triton.jit
def _integers(target, x):
    low, high = -7, 7
    tl.store(target, low // 2)
    tl.store(target + 1, low % 2)
    tl.store(target + 2, (DOUBLE * x).to(tl.int64))
    tl.store(target + 3, x * x)
    tl.store(target + 4, x * high)
    tl.store(target + 5, not x > 0)


def test_integer_arithmetic_is_tritons_and_not_pythons():
    target = torch.zeros(6, dtype=torch.int64)
    for _first_recorded_then_replayed in range(2):
        _integers[(1,)](target, 2**16 + 1)
        assert target.tolist() == [-3, -1, 2**17 + 2, 2**17 + 1, 7 * 2**16 + 7, 0]


@triton.jit
def _described(source, target, pointers):
    block = tl.make_tensor_descriptor(source, [3, 4], [4, 1], [4, 4]).load([0, 0])
    cells = tl.make_block_ptr(target, (4, 4), (4, 1), (0, 0), (4, 4), (1, 0))
    tl.store(cells, block + tl.load(tl.load(pointers).to(tl.pointer_type(tl.float32))))


def test_descriptors_block_pointers_and_pointers_from_memory():
    source, target, extra = torch.ones(3, 4), torch.zeros(4, 4), torch.tensor([10.0])
    _described[(1,)](source, target, torch.tensor([extra.data_ptr()]))
    assert target[:, 0].tolist() == [11, 11, 11, 10]


@triton.autotune([triton.Config({"VALUE": 1}), triton.Config({"VALUE": 2})], key=[])
@triton.jit
def _last_program(target, VALUE: tl.constexpr):
    tl.store(target, 10 * VALUE + tl.program_id(0))


def test_programs_run_in_either_order_with_the_first_configuration():
    target = torch.zeros(1)
    _last_program[(3,)](target)
    assert target.item() == 12
    with interpreter.reversed_programs():
        _last_program[(3,)](target)
    assert target.item() == 10


@triton.jit
def _assembly(target):
    tl.inline_asm_elementwise("mov.b32 $0, 0;", "=r", [], tl.int32, True, 1)


def test_what_only_a_gpu_can_run_is_said_so():
    with pytest.raises(interpreter.NotInterpretable, match="inline assembly"):
        _assembly[(1,)](torch.zeros(1))


@triton.jit
def _masked_and_summed(source, masked, total):
    lanes = tl.arange(0, 4)
    tl.store(masked + lanes, tl.load(source + lanes, mask=lanes < 2))
    tl.store(total, tl.sum(tl.load(source + lanes)))


def test_a_masked_lane_with_no_other_is_poison_and_a_narrow_sum_rounds_at_each_step():
    source, masked, total = torch.tensor([256, 1, 1, 0], dtype=torch.bfloat16), torch.zeros(4), torch.zeros(1)
    _masked_and_summed[(1,)](source, masked, total)
    assert masked.isnan().tolist() == [False, False, True, True]
    assert total == 256  # in float32 it would be 258, which bfloat16 can hold
