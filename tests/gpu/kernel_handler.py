"""A worker's handler that runs one of this file's functions on the software GPU, with values."""

from pathlib import Path

from vllm_harness.inside.gpu_logs import facts_of_log, unless_unsupported
from vllm_harness.inside.handler import Handler
from vllm_harness.inside.vllm_on_gpu import install_in_worker
from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.gpus import GPUS

GPU = install_in_worker(GPUS["H100"], count=1)  # before torch is imported

import torch  # noqa: E402
import triton  # noqa: E402
import triton.language as tl  # noqa: E402

from vllm_harness.gpu.triton import launches, splitting, translation  # noqa: E402


class KernelHandler(Handler):
    def run(self, case):
        with GPU.mode("shapes" if case.model == "whole_model" else "values", sanitize=True) as log:
            answer = globals()[case.model](**case.options)
        return unless_unsupported(
            log, Outcome("accepted", "run", facts={"answer": answer, **facts_of_log(log)})
        )


@triton.jit
def _pass_on(values, arrived, target):
    own = tl.program_id(0)
    tl.store(values + own, own * 10)
    tl.atomic_add(arrived, 1)
    while tl.atomic_add(arrived, 0) < target:
        pass
    tl.store(values + 4 + own, tl.load(values + (own + 1) % 4))


def barrier(target):
    values, arrived = (torch.zeros(size, dtype=torch.int32, device="cuda") for size in (8, 1))
    _pass_on[(4,)](values, arrived, target)
    return values[4:].tolist()


@triton.jit
def _sort(values, SIZE: tl.constexpr):
    places = values + tl.arange(0, SIZE)
    tl.store(places, tl.sort(tl.load(places)))


def sort(size):
    values = torch.randn(size).cuda()
    wanted = values.cpu().sort().values
    texts = []
    program = launches.Kernel._program
    launches.Kernel._program = lambda kernel: texts.append(kernel._compiled.text) or program(kernel)
    splitting.MOST_OPTIMISED = 1000
    _sort[(1,)](values, size)
    functions = translation.translate(texts[0], "sort").source.split("define ")
    optimised = [text.count("\n") for text in functions if "optnone" not in text]
    return {"sorted": torch.equal(values.cpu(), wanted), "all": sum(optimised), "largest": max(optimised)}


def top_k_and_top_p():
    from vllm.v1.sample.ops.topk_topp_triton import apply_top_k_top_p_triton

    logits = torch.randn(4, 5000, generator=torch.Generator().manual_seed(0)) * 2
    k, p = torch.tensor([5, 900, 5000, 40]), torch.tensor([1.0, 1.0, 0.95, 0.5])
    kept = apply_top_k_top_p_triton(logits.cuda(), k.cuda(), p.cuda()).cpu().isfinite()
    wanted = []
    for row, most, mass in zip(logits.double(), k, p, strict=True):
        best = row.topk(int(most))
        odds = best.values.softmax(0)
        wanted.append(sorted(best.indices[odds.cumsum(0) - odds < mass].tolist()))
    return {"kept": [row.nonzero()[:, 0].tolist() for row in kept], "wanted": wanted}


def whole_model():
    resident = lambda: int(Path("/proc/self/statm").read_text().split()[1]) << 12  # noqa: E731
    experts = [torch.zeros(1024, 1024, dtype=torch.int32, device="cuda") for _ in range(100)]
    experts[1][500, 3] = 7
    before = resident()
    repacked = [(expert.T.contiguous() >> 0).clone() for expert in experts]
    ones, on_host = experts[2] + 1, torch.zeros(1 << 20, 1 << 16)
    on_host[-1, -1] = 5
    values = (repacked[0][3, 500], repacked[1][3, 500], ones[9, 9], on_host[0, 0], on_host[-1, -1])
    return {
        "shown": repr(ones[0, :2].float()),
        "grown": resident() - before,
        "values": list(map(int, values)),
    }
