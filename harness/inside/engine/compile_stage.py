"""The `compile` stage: the built engine's attention layers see a prefill and a decode batch.

Each Triton kernel that they launch is compiled for the simulated GPU, and must fit its shared memory.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import torch
import triton

from vllm_harness.inside.engine.built_engine import attention_layers, backend_name
from vllm_harness.inside.engine.triton_launches import compiling_launches
from vllm_harness.inside.errors import vllm_path
from vllm_harness.inside.handler import Unsupported
from vllm_harness.inside.statements import without_values
from vllm_harness.strategies.engine.factors import TRITON_BACKENDS
from vllm_harness.strategies.gpus import Gpu

# (query tokens, all tokens) of each request: a decode, then a decode beside a prefill.
_BATCHES = (((1, 40),), ((1, 40), (24, 24)))


class _Compiler:
    def __init__(self, gpu: Gpu, value_bytes: int) -> None:
        self.gpu, self.value_bytes = gpu, value_bytes
        self.shared: dict[str, int] = {}
        self.failures: list[dict[str, str]] = []

    def __call__(self, kernel: Any, compile_it: Callable[[], Any]) -> None:
        name, gpu = kernel.fn.__name__, f"{self.gpu.name} (SM{self.gpu.sm})"
        try:
            shared = compile_it().metadata.shared
        except (triton.TritonError, RuntimeError) as error:
            reason = _innermost_reason(error)
            self._fail(
                kernel,
                f"cannot compile: {without_values(reason)}",
                f"{name} cannot compile for {gpu}: {reason}",
            )
            return
        self.shared[name] = max(shared, self.shared.get(name, 0))
        if shared > self.gpu.shared_memory:
            need = f"{name} needs {shared:,} bytes of shared memory, and {gpu} has {self.gpu.shared_memory:,}"
            # The width is part of the cause, or a known overflow in float32 would hide a new one in bfloat16.
            room = f"{self.gpu.shared_memory} bytes of shared memory"
            self._fail(kernel, f"{self.value_bytes}-byte values do not fit {room}", need)

    def _fail(self, kernel: Any, cause: str, message: str) -> None:
        file = vllm_path(kernel.fn.__code__.co_filename) or kernel.fn.__module__
        failure = {"file": file, "kernel": kernel.fn.__name__, "cause": cause, "message": message}
        if failure not in self.failures:
            self.failures.append(failure)


def compile_attention(config: Any, runner: Any, gpu: Gpu) -> dict[str, Any]:
    compiler, layers = _Compiler(gpu, config.model_config.dtype.itemsize), attention_layers(config)
    not_compiled = {name for layer in layers.values() if (name := backend_name(layer)) not in TRITON_BACKENDS}
    _stop_before_assembly()
    for group in itertools.chain.from_iterable(runner.attn_groups):
        layer = layers[group.layer_names[0]]
        if backend_name(layer) in TRITON_BACKENDS and group.metadata_builders:
            with compiling_launches(compiler):
                _drive(config, group.metadata_builders[0], layer)
            if _is_mla(layer):
                not_compiled.add("MLA prefill")  # FlashAttention or FlashInfer does it, whatever the backend
            if not (compiler.shared or compiler.failures):
                raise Unsupported("a Triton backend launched no kernel")
    return {
        "shared_memory": compiler.shared,
        "kernel_failures": compiler.failures,
        "not_compiled": sorted(not_compiled),
    }


def _stop_before_assembly() -> None:
    """Shared memory is settled before ptxas, which takes most of the time."""

    def skip_last_stages(*args: Any) -> Any:
        if not args:
            return "without-assembly", "without-assembly"  # keeps these apart in Triton's cache
        args[1]["cubin"] = lambda source, metadata: b""
        return None

    triton.knobs.runtime.add_stages_inspection_hook = skip_last_stages


def _drive(config: Any, builder: Any, layer: Any) -> None:
    from vllm.config import set_current_vllm_config
    from vllm.forward_context import set_forward_context

    for requests in _BATCHES[: 1 if _is_mla(layer) else config.scheduler_config.max_num_seqs]:
        with torch.inference_mode(), set_current_vllm_config(config):
            common = _batch(config, requests, builder.kv_cache_spec.block_size)
            metadata = {layer.layer_name: builder.build(0, common)}
            tokens, slots = common.num_actual_tokens, {layer.layer_name: common.slot_mapping}
            on_each_rank = torch.full((config.parallel_config.data_parallel_size,), tokens)
            with set_forward_context(
                metadata, config, num_tokens=tokens, num_tokens_across_dp=on_each_rank, slot_mapping=slots
            ):
                _forward(layer, tokens, config.model_config.dtype)


def _batch(config: Any, requests: tuple[tuple[int, int], ...], block_size: int) -> Any:
    from vllm.v1.attention.backend import CommonAttentionMetadata

    queries, lengths = (torch.tensor(column, dtype=torch.int32) for column in zip(*requests, strict=True))
    starts = torch.tensor([0, *itertools.accumulate(queries.tolist())], dtype=torch.int32)
    tokens, blocks = int(starts[-1]), -(-config.model_config.max_model_len // block_size)
    known = {
        "query_start_loc": starts.cuda(),
        "query_start_loc_cpu": starts,
        **dict.fromkeys(("seq_lens", "dcp_local_seq_lens"), lengths.cuda()),
        **dict.fromkeys(("seq_lens_cpu_upper_bound", "_seq_lens_cpu", "dcp_local_seq_lens_cpu"), lengths),
        "dcp_local_seq_lens_cpu_upper_bound": lengths,
        "_num_computed_tokens_cpu": lengths - queries,
        "is_prefilling": queries > 1,
        "num_reqs": len(requests),
        "num_actual_tokens": tokens,
        "max_query_len": int(queries.max()),
        "max_seq_len": int(lengths.max()),
        "block_table_tensor": torch.zeros(len(requests), blocks, dtype=torch.int32, device="cuda"),
        "slot_mapping": torch.arange(tokens, device="cuda"),
        "positions": torch.arange(tokens, device="cuda"),
    }
    fields = {field.name for field in dataclasses.fields(CommonAttentionMetadata)}
    return CommonAttentionMetadata(**{name: value for name, value in known.items() if name in fields})


def _is_mla(layer: Any) -> bool:
    return hasattr(layer, "kv_lora_rank")


def _forward(layer: Any, tokens: int, dtype: Any) -> None:
    def zeros(*shape: int) -> Any:
        return torch.zeros(tokens, *shape, dtype=dtype, device="cuda")

    if _is_mla(layer):
        query = zeros(layer.num_heads, layer.qk_nope_head_dim + layer.qk_rope_head_dim)
        shape = torch.Size((tokens, layer.num_heads * layer.v_head_dim))
        layer(query, zeros(layer.kv_lora_rank), zeros(1, layer.qk_rope_head_dim), output_shape=shape)
    else:
        keys, values = layer.num_kv_heads * layer.head_size, layer.num_kv_heads * layer.head_size_v
        layer(zeros(layer.num_heads * layer.head_size), zeros(keys), zeros(values))


def _innermost_reason(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    reason = getattr(error, "error_message", None) or str(error)
    return " ".join(reason.strip().splitlines()[-1:]) or type(error).__name__
