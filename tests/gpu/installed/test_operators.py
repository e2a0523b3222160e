"""Modes, threads, and torch's own operators."""

import concurrent.futures
import multiprocessing

import pytest
import torch

from vllm_harness.gpu import installed


@pytest.fixture(autouse=True)
def log():
    with installed().mode("values", sanitize=True) as log:
        yield log


def doubled():
    return (torch.arange(4.0, device="cuda").half() * 2).tolist()


def test_values_are_computed_in_any_thread_and_in_a_fork():
    with (
        concurrent.futures.ThreadPoolExecutor() as threads,
        multiprocessing.get_context("fork").Pool(1) as forks,
    ):
        assert [doubled(), threads.submit(doubled).result(), forks.apply(doubled)] == [[0, 2, 4, 6]] * 3


def test_a_mode_ends_with_its_block(log):
    with installed().mode("shapes", count=1) as inner:
        assert (torch.ones(64, 64, device="cuda").half() + 1).count_nonzero() == 0
        assert (torch.arange(3, device="cuda") + 1).tolist() == [1, 2, 3]
        assert (torch.cuda.device_count(), installed().log is inner) == (1, True)
    assert (torch.ones(64, 64, device="cuda").half() + 1).eq(2).all()
    assert (torch.cuda.device_count(), installed().log is log) == (2, True)


def test_only_allocations_mode_has_endless_memory():
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(100 << 30, dtype=torch.uint8, device="cuda")
    with installed().mode("allocations"):
        assert len(torch.empty(100 << 30, dtype=torch.uint8, device="cuda")) == 100 << 30
        torch.cuda.empty_cache()


def test_new_floats_are_poisoned_only_when_sanitizing():
    assert torch.empty(4, device="cuda").isnan().all()
    with installed().mode("values"):
        assert torch.empty(4, device="cuda").tolist() == [0] * 4


@pytest.mark.parametrize(
    "job",
    [
        lambda x: x % 3 + 0.5,
        lambda x: 2**x,
        lambda x: torch.where(x > 2, x, 0.25),
        lambda x: x[x > 1].cumsum(0),
        lambda x: x.to(torch.float8_e4m3fn if x.is_cuda else torch.half).flip(0).float(),
        lambda x: x.half().log_softmax(0, dtype=torch.float32),
    ],
)
def test_an_operator_gives_what_it_does_on_the_cpu(job, log):
    torch.testing.assert_close(job(torch.arange(6, device="cuda")).cpu(), job(torch.arange(6)))
    assert log.unsupported == set()


def test_the_host_code_still_checks():
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(2, device="cuda") + torch.ones(2)


def test_what_a_kernel_would_assert_is_an_error():
    torch._assert_async(torch.ones((), device="cuda"), "holds")
    with pytest.raises(RuntimeError, match="does not hold"):
        torch._assert_async(torch.zeros((), device="cuda"), "does not hold")
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.zeros(2, device="cuda").gather(0, torch.tensor([2], device="cuda"))


def test_what_only_the_cpu_refuses_is_unsupported(log):
    torch.ones(1, dtype=torch.int64, device="cuda") // torch.zeros(1, dtype=torch.int64, device="cuda")
    assert log.unsupported == {"aten::floor_divide"}


def test_random_numbers_follow_the_cuda_generator():
    def draws():
        torch.cuda.manual_seed(3)
        return [torch.randn(4, device="cuda").tolist() for _ in range(2)]

    assert draws() == (again := draws())
    assert again[0] != again[1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])  # the flash kernel, and the efficient one
def test_fused_attention(dtype, log):
    parts = torch.randn(3, 2, 4, 9, 64).to(dtype)
    attend = torch.nn.functional.scaled_dot_product_attention
    given, wanted = attend(*parts.cuda(), is_causal=True), attend(*parts.float(), is_causal=True)
    torch.testing.assert_close(given.float().cpu(), wanted, atol=2e-3, rtol=0)
    assert (len(log.operators), log.unsupported) == (1, set())


def test_opcheck_and_dynamo_work():
    @torch.library.custom_op("tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)
    x = torch.arange(3.0, device="cuda")
    assert set(torch.library.opcheck(twice, (x,)).values()) == {"SUCCESS"}
    assert torch.compile(lambda x: twice(x) + x.sum().item(), backend="aot_eager")(x).tolist() == [3, 5, 7]
