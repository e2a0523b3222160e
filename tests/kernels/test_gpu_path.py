"""As much of what runs on a GPU as can run without one."""

import ast
import json
import os
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from vllm_harness.errors import HarnessError
from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.kernels.adapters import libraries
from vllm_harness.kernels.examination import examine
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.reports.kernel_script import kernel_script
from vllm_harness.strategies.kernel.case import KernelCase, Request
from vllm_harness.strategies.kernel.corpus import read_corpus
from vllm_harness.workers.pool import Pool

ROOT = Path(__file__).parents[2]


def attention_from_pages(query, keys, values, pages, length, scale, causal, window_left, softcap):
    """One request, as FlashAttention and FlashInfer document it."""
    keys, values = (half[pages.long()].flatten(0, 1)[:length].float() for half in (keys, values))
    keys, values = (half.repeat_interleave(query.shape[1] // half.shape[1], 1) for half in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query.float(), keys) * scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    distance = torch.arange(length - len(query), length)[:, None] - torch.arange(length)
    hidden = (causal & (distance < 0)) | ((window_left >= 0) & (distance.abs() > window_left))
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(2), values)


def with_the_signature_of(file, *path):
    """Gives a stand-in the parameter names of the pinned release's function."""
    node = ast.parse(file.read_text())
    for name in path:
        node = [each for each in node.body if getattr(each, "name", None) == name][-1]
    names = ", ".join(f"{argument.arg}=None" for argument in node.args.args if argument.arg != "self")
    return lambda body: eval(f"lambda {names}: body(SimpleNamespace(**locals()))", globals() | {"body": body})


@pytest.mark.parametrize("kernel", ["flash_attention", "flashinfer"])
def test_the_libraries_adapters_fit_their_real_signatures(pinned_target, monkeypatch, kernel):
    @with_the_signature_of(
        pinned_target.package / "vllm_flash_attn/flash_attn_interface.py", "flash_attn_varlen_func"
    )
    def flash(a):
        for index, length in enumerate(a.seqused_k.tolist()):
            rows = slice(*a.cu_seqlens_q[index : index + 2])
            options = (a.softmax_scale, a.causal, (a.window_size or [-1])[0], a.softcap)
            a.out[rows] = attention_from_pages(a.q[rows], a.k, a.v, a.block_table[index], length, *options)

    def wrapper(_workspace, layout):
        plans = []

        def run(query, cache):
            (a,), cache = plans, [half.transpose(1, 2) if layout == "HND" else half for half in cache]
            outputs = []
            for index, last in enumerate(a.paged_kv_last_page_len.tolist()):
                pages = a.paged_kv_indices[slice(*a.paged_kv_indptr[index : index + 2])]
                options = (
                    (len(pages) - 1) * a.page_size + last,
                    a.sm_scale,
                    a.causal,
                    a.window_left,
                    a.logits_soft_cap,
                )
                outputs.append(
                    attention_from_pages(
                        query[slice(*a.qo_indptr[index : index + 2])], *cache, pages, *options
                    )
                )
            return torch.cat(outputs)

        file = pinned_target.package.parent / "flashinfer/prefill.py"
        plan = with_the_signature_of(file, "BatchPrefillWithPagedKVCacheWrapper", "plan")(plans.append)
        return SimpleNamespace(plan=plan, run=run)

    found = {"get_flash_attn_version": lambda: 3, "flash_attn_varlen_func": flash}
    monkeypatch.setattr(libraries, "find", lambda name, _module: found.get(name, wrapper))
    options = {"dtype": "float16", "kv_heads": 2, "group": 2, "window": 20, "softcap": 2.0, "layout": "heads"}
    case = KernelCase(kernel, (Request(5, 27), Request(1, 40)), shuffled_pages=True, **options)
    assert examine(getattr(libraries, kernel), case)["faults"] == {}


def test_a_script_fails_on_each_known_finding_and_passes_on_sound_cases(pinned, pinned_target):
    known = [entry.case for entry in read_known(built_in_list()).finding if entry.suite == "kernels"]
    rich = [
        case for case in read_corpus(production=False) if not case.high_pages and case.scores == "ordinary"
    ]
    rich.sort(key=lambda case: -case.heads * sum(request.length + 32 for request in case.requests))
    cheapest = {case.kernel: case for case in rich}.values()
    sound = [case for case in cheapest if not pinned.judge("kernels", case)]
    assert len(known) > 5 < len({case.kernel for case in sound})
    environment = (("TRITON_INTERPRET", "1"), ("PYTHONPATH", str(Path(__file__).parent)))
    spec = WorkerSpec("script_handler:ScriptHandler", (("device", "cpu"),), environment)
    pool = Pool(pinned_target, jobs=1)
    try:
        for case in known + sound:
            script = kernel_script(case)
            assert "vllm_harness" not in script
            assert ("by luck" in script) == (case.relation == "program_order")
            outcome = pool.run(spec, case, timeout=60)
            assert outcome.facts["raised"] in (
                ("AssertionError", "ValueError") if case in known else (None,)
            ), case
    finally:
        pool.close()


def test_a_script_is_short_and_only_for_vllms_kernels():
    assert kernel_script(KernelCase("unified", (Request(3),), causal=False, window=2)).count("\n") < 300
    with pytest.raises(HarnessError, match="not one of vLLM's kernels"):
        kernel_script(KernelCase("mine.py:kernel"))


def test_timings_can_be_saved(tmp_path):
    saved = tmp_path / "timings.json"
    command = [sys.executable, "-P", "-m", "pytest", "--noconftest", "benchmarks/test_kernel_timings.py"]
    # pytest-benchmark turns itself off where it finds xdist's variables.
    environment = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    environment["KERNEL_TEST_DEVICE"] = "cpu"
    subprocess.run([*command, f"--benchmark-json={saved}"], cwd=ROOT, env=environment, check=True)
    assert len(json.loads(saved.read_text())["benchmarks"]) == 3


def test_the_example_passes():
    runpy.run_path(str(ROOT / "examples/custom_kernel.py"))["test_decode"]()
