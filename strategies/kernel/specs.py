"""The kernels under test: the features that each takes, and the preconditions that vLLM's callers keep."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from vllm_harness.strategies.kernel.fields import FEATURES, Changes, KernelFields, features
from vllm_harness.strategies.plain import suggestion

Rule = Callable[[KernelFields], bool]

# Pairs of the size of a key and, where it differs, of a value. The simplest comes first.
HEAD_SIZES = ((32, 0), (64, 0), (128, 0), (256, 0), (48, 0), (80, 0), (96, 0), (160, 0))
BLOCK_SIZES = (16, 16, 16, 32, 64, 128, 48, 80, 272)  # as often as each is to be drawn
_LATENT_SIZES = ((48, 32), (96, 64), (128, 128), (288, 256), (576, 512), (112, 96))
_UNEQUAL_SIZES = ((48, 32), (96, 64), (192, 128), (64, 48), (32, 64))

# The fields that turn on a feature which a kernel cannot do without.
REQUIRABLE: dict[str, Changes] = {
    "half_precision": {"dtype": "float16"},
    "bfloat16": {"dtype": "bfloat16"},
    "non_causal": {"causal": False},
    "split": {"splits": 2},
    "head_major_cache": {"layout": "heads"},
    "fused_cache": {"layout": "fused"},
    "packed_cache": {"layout": "packed"},
    "latent_cache": {"layout": "latent"},
}

# No kernel can opt out of these.
UNIVERSAL = features("extreme_scores negative_scores dominant_key nan_filler relation compiled")


@dataclass(frozen=True)
class KernelSpec:
    name: str
    where: str  # "file:function", as findings give it
    supports: frozenset[str]
    requires: frozenset[str] = frozenset()
    conflicts: tuple[frozenset[str], ...] = ()  # features that it does not take all at once
    preconditions: Mapping[str, Rule] = field(default_factory=dict)
    # What all its callers in vLLM keep to besides. A case that does not is valid, and is never generated.
    callers_keep: Mapping[str, Rule] = field(default_factory=dict)
    head_sizes: tuple[tuple[int, int], ...] = HEAD_SIZES
    block_sizes: tuple[int, ...] = BLOCK_SIZES
    # Kernels that it calls, with the fields to change: a fault that one of them shows too is that one's.
    calls: Mapping[str, Changes] = field(default_factory=dict)
    writes_cache: bool = False  # and computes no attention
    gpu_only: bool = False

    def __post_init__(self) -> None:
        for names, known in ((self.supports, FEATURES.keys()), (self.requires, REQUIRABLE.keys())):
            for name in sorted(names - known):
                raise ValueError(f"unknown feature {name!r}; {suggestion(name, known)}")

    def objection(self, case: KernelFields) -> str | None:
        """Why the case is not one for this kernel."""
        used = case.own_features
        if extra := used - self.supports - self.requires - UNIVERSAL:
            return f"{self.name} does not take {', '.join(sorted(extra))}"
        if missing := self.requires - used:
            return f"{self.name} needs {', '.join(sorted(missing))}"
        for conflict in self.conflicts:
            if conflict <= used:
                return f"{self.name} does not take {' with '.join(sorted(conflict))}"
        return next(
            (f"{self.name} needs {need}" for need, holds in self.preconditions.items() if not holds(case)),
            None,
        )

    def is_reachable(self, case: KernelFields) -> bool:
        return all(holds(case) for holds in self.callers_keep.values())

    def simplest_fields(self) -> Changes:
        head_size, value_size = self.head_sizes[0]
        fields = {"head_size": head_size, "value_size": value_size, "block_size": self.block_sizes[0]}
        for name, turning_on in REQUIRABLE.items():
            if name in self.requires:
                fields |= turning_on
        return fields


_OPS = "vllm/v1/attention/ops"
_BACKENDS = "vllm/v1/attention/backends"

_SHAPES = features(
    "half_precision bfloat16 grouped odd_group large_group odd_head_size token_strides padding"
)
# Where each query head has a program of its own, a large group adds only time.
_PER_HEAD = _SHAPES - {"large_group"}
_PARTS = _PER_HEAD - {"padding"} | features("several_queries odd_split head_strides")
_MIXED = features("several_queries empty_request")
_PAGES = features("odd_block_size shuffled_pages shared_pages padded_pages high_pages")
_WINDOWS = features("window unit_window freed_pages")
_UNIFIED = (_SHAPES | _MIXED | _PAGES | _WINDOWS) | features(
    "fp8_cache per_token_scales fp8_per_token fp8_query fp8_output non_causal per_request_causal "
    "chunked_window pinned_prefix spans clamped_spans softcap alibi alibi_sqrt sinks head_major_cache"
)
_MLA = (_SHAPES | _PAGES) | features("fp8_cache split odd_split")
_PREFIX = (_SHAPES | _MIXED | _PAGES | _WINDOWS) | features(
    "fp8_cache e5m2 fp8_output non_causal alibi sinks head_strides keys_from_cache"
)
# The first three are refused by name. The last has no agreed meaning: here a window bounds only the past.
_PREFIX_CONFLICTS = tuple(
    map(features, ("alibi sinks", "alibi fp8_output", "alibi keys_from_cache", "non_causal window"))
)

_NO_CONTEXT = {"requests with no context": lambda case: not any(request.context for request in case.requests)}
_UNIFORM = {"one query length": lambda case: len({request.query for request in case.requests}) == 1}
_SHORT = {"at most 8 queries a request": lambda case: all(request.query <= 8 for request in case.requests)}

_ALIBI_MODELS = {
    "no model with ALiBi has sinks": lambda case: case.alibi == "none" or not case.sinks,
}
_UNIFIED_CALLERS = _ALIBI_MODELS | {
    "a span longer than the window is dropped, unless the model clamps it": lambda case: (
        not case.window
        or case.clamp_spans
        or all(last - first < case.window for request in case.requests for first, last in request.spans)
    ),
    "a block of non-causal queries fits its window": lambda case: (
        not case.window or all(case.is_causal(item) or item.query <= case.window for item in case.requests)
    ),
}
_PREFIX_CALLERS = {"no model with ALiBi has a window": lambda case: case.alibi == "none" or not case.window}
_ENCODER_CALLERS = {"a window reaches past the token itself": lambda case: case.window != 1}

_ALL = (
    KernelSpec(
        "unified",
        f"{_OPS}/triton_unified_attention.py:unified_attention",
        _UNIFIED | features("e5m2 split head_strides fused_cache"),
        callers_keep=_UNIFIED_CALLERS,
    ),
    KernelSpec(
        "unified_diffkv",
        f"{_OPS}/triton_unified_attention_diffkv.py:unified_attention_diffkv",
        (_SHAPES | _MIXED | _PAGES | _WINDOWS) | features("softcap alibi alibi_sqrt sinks split fused_cache"),
        callers_keep=_ALIBI_MODELS,
        head_sizes=_UNEQUAL_SIZES,
    ),
    KernelSpec(
        "decode",
        f"{_OPS}/triton_decode_attention.py:decode_attention_fwd",
        (_MLA | _WINDOWS) | features("e5m2 softcap head_strides head_major_cache fused_cache"),
        callers_keep={
            "only MLA has groups of over 16, and it has one KV head": lambda case: (
                case.kv_heads == 1 or case.group <= 16 or case.group % 16 == 0
            )
        },
    ),
    KernelSpec(
        "mla_decode",
        f"{_OPS}/triton_decode_attention.py:decode_attention_fwd",
        (_MLA | _WINDOWS) | features("softcap head_strides"),
        requires=features("latent_cache"),
        head_sizes=_LATENT_SIZES,
        calls={"decode": {"layout": "tokens", "value_size": 0}},
    ),
    KernelSpec(
        "mla_verify",
        f"{_OPS}/triton_decode_attention.py:decode_attention_fwd_verify",
        _MLA - features("odd_head_size") | features("several_queries head_strides"),
        requires=features("latent_cache"),
        preconditions=_UNIFORM | _SHORT,
        head_sizes=_LATENT_SIZES,
    ),
    KernelSpec(
        "prefill",
        f"{_OPS}/triton_prefill_attention.py:context_attention_fwd",
        _PER_HEAD | _MIXED | features("non_causal window unit_window sinks head_strides"),
        preconditions=_NO_CONTEXT,
        callers_keep=_ENCODER_CALLERS,
    ),
    KernelSpec(
        "prefix_prefill",
        f"{_OPS}/prefix_prefill.py:context_attention_fwd",
        _PREFIX,
        requires=features("packed_cache"),
        conflicts=_PREFIX_CONFLICTS,
        callers_keep=_PREFIX_CALLERS,
    ),
    KernelSpec(
        "chunked_prefill",
        f"{_OPS}/chunked_prefill_paged_decode.py:chunked_prefill_paged_decode",
        _PREFIX,
        requires=features("packed_cache"),
        conflicts=_PREFIX_CONFLICTS,
        callers_keep=_PREFIX_CALLERS,
        calls={"prefix_prefill": {}},
    ),
    KernelSpec(
        "merge",
        f"{_OPS}/triton_merge_attn_states.py:merge_attn_states",
        _PARTS | features("split fp8_output infinite_lse"),
        preconditions=_SHORT
        | {"a token stride of heads times the head stride": lambda case: case.strides != "token"},
    ),
    KernelSpec(
        "cp_correction",
        f"{_OPS}/dcp.py:correct_attn_out",
        _PARTS | features("base2_lse"),
        requires=features("split"),
        head_sizes=((32, 0), (64, 0), (128, 0), (512, 0), (192, 0)),
        preconditions=_SHORT,
    ),
    KernelSpec(
        "cache_write",
        f"{_OPS}/triton_reshape_and_cache_flash.py:triton_reshape_and_cache_flash",
        (_SHAPES - features("grouped odd_group large_group") | _MIXED | _PAGES)
        | features("fp8_cache head_major_cache fused_cache packed_cache"),
        writes_cache=True,
    ),
    KernelSpec(
        "TRITON_ATTN",
        f"{_BACKENDS}/triton_attn.py:TritonAttentionImpl.forward",
        _UNIFIED,
        # Some releases fill the scales of every page, which would touch all of a sparse cache.
        conflicts=(features("per_token_scales high_pages"),),
        callers_keep=_UNIFIED_CALLERS,
        calls={"unified": {"splits": 16}},
    ),
    KernelSpec(
        "TRITON_ATTN_encoder",
        f"{_BACKENDS}/triton_attn.py:TritonAttentionImpl._forward_encoder_attention",
        _PER_HEAD | _MIXED | features("window unit_window sinks"),
        requires=features("non_causal"),
        preconditions=_NO_CONTEXT,
        callers_keep=_ENCODER_CALLERS,
        calls={"prefill": {}},
    ),
    KernelSpec(
        "TRITON_MLA",
        f"{_BACKENDS}/mla/triton_mla.py:TritonMLAImpl.forward_mqa",
        (_MLA - features("odd_split odd_head_size") | _WINDOWS) | features("several_queries non_causal"),
        requires=features("latent_cache half_precision"),
        conflicts=(features("non_causal window"),),
        preconditions=_UNIFORM | _SHORT,
        head_sizes=((320, 256), (576, 512)),
        calls={"mla_decode": {}},
    ),
    KernelSpec(
        "flash_attention",
        "vllm/vllm_flash_attn/flash_attn_interface.py:flash_attn_varlen_func",
        (_SHAPES | _MIXED | _PAGES)
        | features("non_causal window unit_window softcap head_major_cache fused_cache"),
        requires=features("half_precision"),
        gpu_only=True,
    ),
    KernelSpec(
        "flashinfer",
        "flashinfer/prefill.py:BatchPrefillWithPagedKVCacheWrapper.run",
        _SHAPES - features("padding odd_head_size")
        | features("several_queries shuffled_pages shared_pages window unit_window softcap head_major_cache"),
        requires=features("half_precision"),
        gpu_only=True,
    ),
)

KERNELS = {spec.name: spec for spec in _ALL}


def unknown_kernel(name: str, others: Iterable[str] = ()) -> str:
    return (
        f"unknown kernel {name!r} (one of your own is MODULE:ATTR); {suggestion(name, [*KERNELS, *others])}"
    )
