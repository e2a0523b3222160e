"""Cases for the `run` stage: models whose edges lie within short prompts, and options for speed."""

from __future__ import annotations

import re
from collections.abc import Iterator

from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.factors import (
    BACKEND,
    CACHE_DTYPE,
    DCP,
    EP,
    GRAPH_MODE,
    PP,
    TP,
    Change,
    changed,
    speculation,
)
from vllm_harness.strategies.engine.profiles import Config
from vllm_harness.strategies.engine.requests import Request
from vllm_harness.strategies.gpus import DEFAULT_GPU

WINDOW, BLOCK, BUDGET = 24, 16, 32
_SHALLOW: Config = {"num_hidden_layers": 2}
MODELS: dict[str, Config] = {
    **dict.fromkeys(("dense", "qwen3", "uncompiled", "fp8", "pooling", "classifier"), _SHALLOW),
    "sliding": _SHALLOW | {"sliding_window": WINDOW},
    # The cap is low enough to bite.
    "interleaved": _SHALLOW
    | {
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention", "full_attention"],
        "attn_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 128,
    },
    "mamba": _SHALLOW | {"chunk_size": 32},
    **{name: {} for name in ("mla", "moe", "hybrid")},
}
SHORTENED_KEYS = frozenset(key for changes in MODELS.values() for key in changes)
FEW_SEQUENCES = Change({"max-num-seqs": 8})  # so that few graphs are captured, and each is replayed

EAGER, FIRST_RUNNER = Change({"enforce-eager": True}), Change(env={"VLLM_USE_V2_MODEL_RUNNER": "0"})
CHUNKED = Change({"max-num-batched-tokens": BUDGET})
CRAMPED = Change({"num-gpu-blocks-override": 9, "max-model-len": 96})
TRITON_EXPERTS, TRITON_DELTA = Change({"moe-backend": "triton"}), Change({"gdn-prefill-backend": "triton"})
HALF, FP8_CACHE, LORA = (
    Change({"dtype": "float16"}),
    Change({CACHE_DTYPE: "fp8"}),
    Change({"enable-lora": True}),
)
_SPEED = (
    *(
        "enforce-eager",
        "compilation-config",
        "optimization-level",
        "attention-",
        "block-size",
        "mamba-block-size",
    ),
    *("enable-chunked-prefill", "max-num-batched-tokens", "long-prefill-token-threshold", "async-scheduling"),
    *("enable-prefix-caching", "mamba-cache-mode", "disable-hybrid-kv-cache-manager", "disable-cascade-attn"),
    *("num-gpu-blocks-override", "speculative-config", "moe-backend", "gdn-prefill-backend"),
)
_RANKS = (TP, PP, DCP, EP)

_PAST_THE_WINDOW = (Request(prompt=WINDOW + 1, new=4), Request(prompt=3 * WINDOW, new=3, arrives=1))
_CROWD = tuple(Request(prompt=2 * BLOCK - 2 + at, new=6, shared=BLOCK * (at % 2)) for at in range(4))


def without_speed_options(case: EngineCase, *, keep_ranks: bool = False) -> EngineCase:
    """The plainest way to the same answers: eagerly, on one GPU, with vLLM's defaults."""
    dropped = _SPEED if keep_ranks else (*_SPEED, *_RANKS)
    options = {name: value for name, value in case.options.items() if not name.startswith(dropped)}
    env = {name: value for name, value in case.env.items() if name not in FIRST_RUNNER.env}
    return changed(case.replace(options=options, env=env, draft="", draft_config={}, traced=False), EAGER)


# What lets several engines share a real GPU. A case's own options win.
SHARING = {"gpu-memory-utilization": 0.03, "kv-cache-memory-bytes": 1 << 29}


def hardware_obstacle(case: EngineCase) -> str:
    """Why `--device cuda` leaves a case on the software GPU, if it does."""
    words = (*case.options.items(), *((word, 0) for word in (*case.arguments, case.yaml)))
    obstacles = {
        "it stops before the model runs": case.upto in ("config", "build"),
        "it names a GPU or a platform of its own": case.gpu != DEFAULT_GPU or case.platform != "cuda",
        "it has several ranks": any(re.search("parallel.size", name) and size != 1 for name, size in words),
    }
    return next((cause for cause, holds in obstacles.items() if holds), "")


def run_case(base: EngineCase, model: str, *changes: Change) -> EngineCase:
    case = changed(base.replace(model=model, model_config=MODELS[model], upto="run"), FEW_SEQUENCES, *changes)
    # Such a draft reads the outputs of three layers.
    return changed(case, Change(model_config={"num_hidden_layers": 4})) if case.draft == "eagle3" else case


def serving(*requests: Request) -> Change:
    return Change(fields={"requests": requests})


def run_corpus(base: EngineCase) -> Iterator[EngineCase]:
    """Each path that computes something of its own, once. float16 shows errors eight times smaller."""
    triton, long = Change({BACKEND: "TRITON_ATTN"}), serving(*_PAST_THE_WINDOW)
    rows: tuple[tuple[str, *tuple[Change, ...]], ...] = (
        ("dense",),
        ("dense", HALF, EAGER, CHUNKED),
        ("dense", HALF, triton, CHUNKED),
        ("dense", HALF, FIRST_RUNNER),
        ("dense", HALF, CRAMPED, serving(*_CROWD)),
        ("dense", HALF, LORA),
        ("dense", HALF, Change({TP: 2})),
        ("dense", HALF, speculation("ngram")),
        ("dense", HALF, speculation("eagle")),
        ("dense", FP8_CACHE),
        ("dense", FP8_CACHE, triton),
        ("qwen3", HALF, Change({GRAPH_MODE: "FULL"})),
        ("qwen3", HALF, Change(fields={"gpu": "A100"})),
        ("fp8",),
        ("sliding", HALF, long),
        ("sliding", HALF, long, triton, CHUNKED),
        ("interleaved", CHUNKED),
        ("interleaved", triton),
        ("moe",),
        ("moe", HALF, TRITON_EXPERTS, Change({TP: 2, EP: True})),
        ("mla", HALF, CHUNKED),
        ("mla", HALF, Change({BACKEND: "TRITON_MLA"}), TRITON_EXPERTS),
        ("mamba", HALF, CHUNKED),
        ("hybrid",),
        ("hybrid", TRITON_DELTA, speculation("ngram")),
        ("pooling",),
        ("classifier", HALF),
    )
    return (run_case(base, *row) for row in rows)
