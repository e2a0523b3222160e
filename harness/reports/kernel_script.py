"""A short script that repeats a kernel case on a real GPU, with torch and vLLM and nothing of ours.

The numbers, the call and the reference are cut from the code that ran the case. Only the layout in memory is
written anew, more briefly than a Batch does it, since a script guards no gaps.
"""

from __future__ import annotations

import ast
import dataclasses
import textwrap

from vllm_harness.errors import HarnessError
from vllm_harness.kernels.adapters.registry import ADAPTERS
from vllm_harness.kernels.indices import INDICES
from vllm_harness.kernels.paging import page_count
from vllm_harness.reports.kernel_source import Cutter, used_names
from vllm_harness.strategies.kernel.case import KernelCase, Request

_WIDTH = 110

_START = """
device = sys.argv[1] if len(sys.argv) > 1 else "cuda"
dtype, filler = getattr(torch, case.dtype), torch.nan if case.nan_filler else 7.0
stored = dtype if case.cache == "same" else CACHE_DTYPES[case.cache]
batch = SimpleNamespace(case=case, device=device, dtype=dtype, scale=softmax_scale(case))
batch.sequences = sequences = make_sequences(case, device)
torch.set_default_device(device)
"""

# By the batch's attribute. Each may use those before it.
_PARTS = {
    "watch": "batch.watch = lambda name, tensor: tensor",
    "scratch": "batch.scratch = lambda *shape: torch.full(shape, torch.nan)",
    "rows": """
if case.padding or case.strides != "dense":
    def rows(name, parts):
        dense = torch.cat(parts)
        tokens, heads, size = dense.shape
        head = size + 64 if case.strides == "head" else size
        token = heads * head + 64 if case.strides == "token" else heads * head
        spread = torch.full((tokens + case.padding, token), filler).to(dense.dtype)
        spread = spread.as_strided((len(spread), heads, size), (token, head, 1))
        spread[:tokens] = dense
        return spread
    batch.rows = rows
else:
    batch.rows = lambda name, parts: torch.cat(parts)
""",
    "q_scale": "batch.q_scale = torch.tensor(query_scale(case) if case.fp8_query else 1.0)",
    "k_scale": 'batch.k_scale = torch.tensor(KEY_SCALE if "fp8_cache" in case.own_features else 1.0)',
    "v_scale": 'batch.v_scale = torch.tensor(value_scale(case) if "fp8_cache" in case.own_features else 1.0)',
    "output_scale": "batch.output_scale = torch.tensor(OUTPUT_SCALE) if case.fp8_output else None",
    "alibi_slopes": 'batch.alibi_slopes = alibi_slopes(case, device) if case.alibi != "none" else None',
    "sinks": "batch.sinks = sink_scores(case, device) if case.sinks else None",
    "query": """
if case.fp8_query:
    batch.query = batch.rows("query", [(s.queries / batch.q_scale).to(stored) for s in sequences])
else:
    batch.query = batch.rows("query", [s.queries for s in sequences])
""",
    "key": 'batch.key = batch.rows("key", [s.keys[len(s.keys) - len(s.queries):] for s in sequences])',
    "value": 'batch.value = batch.rows("value", [s.values[len(s.keys)-len(s.queries):] for s in sequences])',
    "output": """
unwritten = torch.full((batch.tokens, case.heads, case.output_size), torch.nan)
batch.output = batch.rows("output", [unwritten.to(torch.float8_e4m3fn if case.fp8_output else dtype)])
""",
    "cache": """
def pages(*shape, dtype=stored):
    size = math.prod(shape)
    memory = torch.empty(batch.pages, size + 64 if case.padded_pages else size, dtype=dtype)
    return memory.copy_(torch.tensor(filler))[:, :size].unflatten(1, shape)
batch.cache = cache = SimpleNamespace()
cache.keys, cache.values = lay_out(case, pages)
if case.cache.endswith("per_token"):
    cache.key_scales = pages(case.block_size, case.kv_heads, dtype=torch.float32)
    cache.value_scales = pages(case.block_size, case.kv_heads, dtype=torch.float32)
for row, each in zip(batch.block_table.tolist(), sequences):
    for position, (key, value) in enumerate(zip(each.keys, each.values)):
        slot = row[position // case.block_size], position % case.block_size
        if case.freed_pages:
            if slot[0] == 0:
                continue
        if case.cache.endswith("per_token"):
            cache.key_scales[slot] = token_scales(key, cache.keys.dtype)
            cache.value_scales[slot] = token_scales(value, cache.keys.dtype)
            key, value = key / cache.key_scales[slot][:, None], value / cache.value_scales[slot][:, None]
        elif case.cache != "same":
            key, value = key / batch.k_scale, value / batch.v_scale
        cache.keys[slot], cache.values[slot] = key.view_as(cache.keys[slot]), value
""",
}

_CHECK_CACHE = """
expected = bits(batch.cache.keys).clone(), bits(batch.cache.values).clone()
{adapter}(batch)
torch.testing.assert_close((bits(batch.cache.keys), bits(batch.cache.values)), expected)
"""
_CHECK_ATTENTION = """
lse = {adapter}(batch)
expected = [attend(case, *pair) for pair in zip(case.requests, sequences) if pair[0].query]
output, exact = batch.output[:batch.tokens].double(), torch.cat([each.output for each in expected])
if case.fp8_output:
    output, exact = output * OUTPUT_SCALE, exact.clamp(-448 * OUTPUT_SCALE, 448 * OUTPUT_SCALE)
torch.testing.assert_close(output, exact, rtol={loose}, atol={loose})
if lse is not None:
    exact = torch.cat([each.lse for each in expected])
    torch.testing.assert_close(lse[:batch.tokens].double(), exact, rtol={loose}, atol={loose})
"""


def kernel_script(case: KernelCase) -> str:
    """The script ends in an error if the kernel is wrong. Of a relation's forms, it runs the case's own."""
    if case.spec is None:
        raise HarnessError(
            f"{case.kernel} is not one of vLLM's kernels; `vllm-harness replay` runs its cases"
        )
    module, adapter = ADAPTERS[case.kernel].split(":")
    cutter = Cutter(case)
    loose = 0.2 if case.fp8_query or case.fp8_output else 0.05 if case.dtype == "bfloat16" else 0.01
    check = _CHECK_CACHE if case.spec.writes_cache else _CHECK_ATTENTION
    start, body = cutter.specialised(_START), cutter.specialised(check.format(adapter=adapter, loose=loose))
    cutter.include({adapter}, f"adapters.{module}")
    for name, source in reversed((_literals(case) | _PARTS).items()):
        if name in _batch_attributes(cutter.definitions + body):
            body = cutter.specialised(source) + body
    main = start + body
    for home in ("batch", "problem", "reference", "memory"):
        cutter.include(used_names(main), home)
    used = used_names(cutter.definitions + main)
    imports = cutter.imports(used) | {"import sys", "from types import SimpleNamespace"}
    sections = (
        _heading(case),
        "\n".join(sorted(imports, key=lambda line: (line.startswith("from"), line))),
        _case_source(case, used),
        *map(ast.unparse, cutter.definitions),
        "\n".join(map(ast.unparse, main)) + '\nprint("The kernel agrees with the reference.")',
    )
    return "\n\n".join(sections) + "\n"


def _literals(case: KernelCase) -> dict[str, str]:
    numbers = {
        "tokens": sum(request.query for request in case.requests),
        "max_query_len": max(request.query for request in case.requests),
        "max_seq_len": max(request.length for request in case.requests),
        "pages": page_count(case),
    }
    tensors = {
        name: f"torch.tensor({values(case)}, dtype=torch.{dtype})"
        for name, (dtype, values) in INDICES.items()
    }
    return {name: f"batch.{name} = {value}" for name, value in (numbers | tensors).items()}


def _batch_attributes(code: list[ast.stmt]) -> set[str]:
    nodes = (node for statement in code for node in ast.walk(statement))
    return {
        node.attr for node in nodes if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "batch"
    }


def _heading(case: KernelCase) -> str:
    paragraphs = [
        case.describe(),
        "Compares the kernel with float64 attention. To see an access out of bounds, run this under "
        "compute-sanitizer with PYTORCH_NO_CUDA_MEMORY_CACHING=1.",
    ]
    if case.relation == "program_order":
        paragraphs.append("The result depends on the order of the programs, so a run may pass by luck.")
    return (
        '"""'
        + "\n\n".join(
            textwrap.fill(paragraph, _WIDTH - 3, break_on_hyphens=False) for paragraph in paragraphs
        )
        + '\n"""'
    )


def _case_source(case: KernelCase, used: set[str]) -> str:
    def namespace(owner: KernelCase | Request, *derived: str) -> str:
        names = [field.name for field in dataclasses.fields(owner) if field.name != "requests"] + [*derived]
        values = ", ".join(f"{name}={getattr(owner, name)!r}" for name in names if f".{name}" in used)
        return textwrap.fill(f"SimpleNamespace({values})", _WIDTH - 10, subsequent_indent=" " * 8)

    requests = "".join(f"    {namespace(request, 'length')},\n" for request in case.requests)
    return f"case = {namespace(case, 'heads', 'output_size')}\ncase.requests = [\n{requests}]"
