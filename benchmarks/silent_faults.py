"""Faults that raise nothing, planted in vLLM. How many do the `run` cases of `check` catch?

python benchmarks/silent_faults.py [NAME...]
"""

import functools
import sys
from typing import NamedTuple

from vllm_harness import Session, resolve_target
from vllm_harness.strategies import EngineCase
from vllm_harness.strategies.engine.runs import run_corpus
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.target import PINNED_RELEASE

CASES = {case.key(): case for case in run_corpus(EngineCase())}
SWITCH = "VLLM_SILENT_FAULT"  # one tree holds them all, so that one worker serves


class Fault(NamedTuple):
    file: str
    after: str  # the text that the expression is the first to follow
    right: str
    wrong: str
    near: str = ""  # cases with these words go first, which only saves time


FLASH, TRITON = "v1/attention/backends/flash_attn.py", "v1/attention/backends/triton_attn.py"
MLA, RUNNER = "v1/attention/backends/mla/", "v1/worker/gpu/model_runner.py"
FLASH_CALL, TRITON_CALL = "_FA4_DENSE_ATTENTION_KERNEL(\n                q=query[", "  unified_attention(\n"
SEQ_LENS, POSITIONS = (
    "self.input_buffers.seq_lens[:num_reqs_padded]",
    "self.input_buffers.positions[:num_tokens_after_padding]",
)
FAULTS = {
    "flash-window": Fault(FLASH, FLASH_CALL, "sliding_window_size", "None", "sliding float16"),
    "flash-window-by-one": Fault(
        FLASH,
        FLASH_CALL,
        "sliding_window_size",
        "[sliding_window_size[0] + (sliding_window_size[0] > 0), sliding_window_size[1]] "
        "if sliding_window_size else None",
        "sliding float16",
    ),
    "flash-scale": Fault(FLASH, FLASH_CALL, "self.scale", "None", "interleaved"),
    "flash-soft-cap": Fault(FLASH, FLASH_CALL, "self.logits_soft_cap", "0.0", "interleaved"),
    "flash-sees-ahead": Fault(FLASH, "            causal = ", "attn_metadata.causal", "False"),
    "flash-misses-a-key": Fault(
        FLASH, "  seqused_k = ", "attn_metadata.seq_lens", "attn_metadata.seq_lens - 1"
    ),
    "flash-neighbours-pages": Fault(
        FLASH, "  block_table = ", "attn_metadata.block_table", "attn_metadata.block_table.roll(1, 0)"
    ),
    "triton-window": Fault(TRITON, TRITON_CALL, "self.sliding_window", "(-1, -1)", "sliding TRITON"),
    "triton-scale": Fault(TRITON, TRITON_CALL, "self.scale", "self.head_size**-0.5", "interleaved TRITON"),
    "triton-soft-cap": Fault(TRITON, TRITON_CALL, "self.logits_soft_cap", "0", "interleaved TRITON"),
    "triton-keys-as-values": Fault(TRITON, TRITON_CALL, "value_cache", "key_cache", "TRITON"),
    "mla-decode-scale": Fault(MLA + "flashattn_mla.py", "q_v=q_nope,", "self.scale", "None", "mla"),
    "mla-triton-scale": Fault(
        MLA + "triton_mla.py", "  decode_attention_fwd(\n", "self.scale", "q.shape[-1] ** -0.5", "TRITON_MLA"
    ),
    "mla-context-masked": Fault(
        MLA + "prefill/flash_attn.py",
        "self.scale,\n            causal=True,",
        "False,  # Context",
        "True",
        "TRITON_MLA",
    ),
    "mla-position": Fault(
        "model_executor/layers/mla.py", "k_pe = self.rotary_emb(", "positions", "positions // 2", "mla"
    ),
    "decode-position-by-one": Fault(
        RUNNER,
        "  seq_lens = ",
        SEQ_LENS,
        f"({POSITIONS}.add_(int(num_tokens_after_padding < 9)), {SEQ_LENS})[1]",
    ),
    "stale-graph-lengths": Fault(
        RUNNER,
        "  prepare_pos_seq_lens(\n",
        "self.input_buffers.seq_lens",
        "setattr(self.input_buffers, 'seq_lens', new := self.input_buffers.seq_lens.clone()) or new",
    ),
    "stale-graph-positions": Fault(
        RUNNER, "  positions=", POSITIONS, f"({POSITIONS}.clone(), {POSITIONS}.zero_())[0]"
    ),
    "skipped-all-reduce": Fault(
        "model_executor/layers/linear.py",
        "if self.reduce_results and self.tp_size > 1:",
        "tensor_model_parallel_all_reduce(output_parallel)",
        "output_parallel",
        "tensor-parallel",
    ),
    "swapped-experts": Fault(
        "model_executor/layers/fused_moe/routed_experts.py",
        "expert_id = self._map_global_expert_id_to_local_expert_id(",
        "global_expert_id",
        "global_expert_id ^ (global_expert_id < 2)",
        "moe",
    ),
    "expert-scale": Fault(
        "model_executor/models/deepseek_v2.py",
        " routed_scaling_factor=",
        "self.routed_scaling_factor",
        "1.0",
        "mla",
    ),
    "forgotten-state": Fault(
        "model_executor/layers/mamba/mamba_mixer2.py",
        "has_initial_states_p = ",
        "attn_metadata.has_initial_states_p",
        "attn_metadata.has_initial_states_p if attn_metadata.has_initial_states_p is None "
        "else attn_metadata.has_initial_states_p & False",
        "mamba",
    ),
    "greedy-token": Fault(
        "v1/worker/gpu/sample/sampler.py", "sampled = gumbel_sample(", "processed_logits", "-processed_logits"
    ),
    "window-freed-early": Fault(
        "v1/core/single_type_kv_cache_manager.py",
        "return max(0, num_computed_tokens - ",
        "self.num_retained_tokens",
        "self.num_retained_tokens - 16",
        "sliding no-enable-prefix-caching",
    ),
    "norm-epsilon": Fault(
        "model_executor/layers/layernorm.py",
        "self.variance_epsilon = ",
        "eps",
        "eps * 10_000",
        "qwen3 requests",
    ),
    "rotary-base": Fault(
        "model_executor/layers/rotary_embedding/base.py",
        "self._compute_inv_freq(",
        "self.base",
        "self.base * 1.05",
        "qwen3 requests",
    ),
    "adapter-scale": Fault(
        "lora/lora_weights.py",
        "self.scaling = ",
        "scaling\n",
        "scaling / 2 if isinstance(scaling, float) else scaling",
        "lora",
    ),
    "embedding-adapter-dropped": Fault(
        "lora/layers/vocab_parallel_embedding.py",
        "add_lora_embedding(\n            full_output, ",
        "full_lora_a_embeddings",
        "full_lora_a_embeddings * 0",
        "embedding-modules",
    ),
    "half-of-the-weights-wake": Fault(
        "device_allocator/cumem.py", "self._copy(cpu_ptr, ptr, ", "handle[1]", "handle[1] // 8", "sleep"
    ),
    "reload-does-nothing": Fault(
        RUNNER,
        "        reload_weights(\n            vllm_config, model, ",
        "weights_iterator",
        "iter(())",
        "sleep",
    ),
    "projector-is-linear": Fault(
        "model_executor/models/llava.py",
        "self.linear_1(image_features)",
        "self.act(hidden_states)",
        "hidden_states",
        "multimodal",
    ),
    "files-load-into-one-block": Fault(
        "v1/kv_offload/tiering/fs/manager.py",
        "batch_load_block(\n                    paths,",
        "offsets",
        "offsets[:1] * len(offsets)",
        "reset-connector",
    ),
    "replicas-swap-their-tokens": Fault(
        "distributed/device_communicators/all2all.py",
        "reduce_scatterv_into_output(\n",
        "hidden_states",
        "hidden_states.roll(sizes[0], 0)",
        "data-parallel",
    ),
    "experts-stay-behind": Fault(
        "distributed/eplb/eplb_state.py",
        "    rearrange_expert_weights_inplace(\n",
        "new_physical_to_logical_map",
        "eplb_model_state.physical_to_logical_map.cpu()",
        "eplb",
    ),
}


def with_faults(target, faults=FAULTS):
    texts = {}
    for name, fault in faults.items():
        path = f"vllm/{fault.file}"
        text = texts.get(path) or (target.package.parent / path).read_text()
        start = text.index(fault.right, text.index(fault.after) + len(fault.after))
        right = fault.right.partition(",  #")[0].strip()
        if (again := text.find(f"' else {right})", start, text.index("\n", start))) >= 0:
            start = again + len("' else ")  # another fault is in the same expression
        is_on = f"__import__('os').environ.get({SWITCH!r}) == {name!r}"
        texts[path] = f"{text[:start]}(({fault.wrong}) if {is_on} else {right}){text[start + len(right) :]}"
    return edited_target(target, texts)


@functools.cache
def is_clean(session, key):
    return not session.judge("config", CASES[key])


def first_catch(session, name):
    """A finding counts only if the same case is clean without the fault."""
    words = FAULTS[name].near.split()
    for case in sorted(CASES.values(), key=lambda case: -sum(word in case.describe() for word in words)):
        found = session.judge("config", case.replace(env=case.env | {SWITCH: name}))
        wrong = [violation for violation in found if violation.severity == "wrong-output"]
        if wrong and is_clean(session, case.key()):
            return wrong[0]
    return None


def main(names):
    caught = 0
    with Session(with_faults(resolve_target(PINNED_RELEASE)), jobs=1) as session:
        for name in names:
            violation = first_catch(session, name)
            caught += violation is not None
            print(
                f"{name}: {f'{violation.where}: {violation.message}' if violation else 'MISSED'}", flush=True
            )
    print(f"{caught} of {len(names)} caught")


if __name__ == "__main__":
    main(sys.argv[1:] or list(FAULTS))
