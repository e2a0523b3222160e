"""A small speculative method, as a vLLM plugin: an EAGLE head that favours tokens it has already seen.

    vllm-harness fuzz speculative --plugin examples/echo_method.py --method echo

To serve with it, name `register` in the `vllm.general_plugins` entry points of your package.
"""

from __future__ import annotations

from typing import Any

import torch
from vllm.v1.worker.gpu.spec_decode.eagle.config import wrap_eagle_hf_config
from vllm.v1.worker.gpu.spec_decode.eagle.utils import load_eagle_model
from vllm.v1.worker.gpu.spec_decode.speculator_config import (
    DraftModelSpeculatorConfig,
    register_speculative_method,
)
from vllm.v1.worker.gpu.spec_decode.target_dependent_ar.speculator import TargetDependentARSpeculator

BONUS = 1.5


class EchoConfig(DraftModelSpeculatorConfig):
    """What the scheduler and the KV cache must know. vLLM's defaults are those of a drafter with no KV."""

    base_method = "eagle"  # for the parts of vLLM that go by name, as the prefix cache of 0.34.0 does
    speculator_class = f"{__name__}.EchoSpeculator"
    uses_target_hidden_states = True
    # The head's KV at a position is made from the next token, so the prefix cache must hash that one too.
    draft_kv_depends_on_lookahead = True

    @classmethod
    def adapt_draft_model_config(cls, spec: Any) -> None:
        wrap_eagle_hf_config(spec, "eagle")

    @property
    def num_lookahead_tokens(self) -> int:
        """The head writes KV for its drafts before the target has seen them."""
        return self.num_speculative_tokens


class EchoSpeculator(TargetDependentARSpeculator):
    def __init__(self, vllm_config: Any, device: torch.device, req_states: Any) -> None:
        super().__init__(vllm_config, device)
        self.req_states = req_states
        # For each request slot: the tokens of its prompt and its output.
        self.seen = torch.zeros(self.max_num_reqs, self.vocab_size, device=device)

    def load_draft_model(self, target_model: torch.nn.Module, target_attn_layer_names: set[str]) -> Any:
        return load_eagle_model(target_model, self.vllm_config)

    @torch.inference_mode()
    def propose(
        self,
        input_batch: Any,
        attn_metadata: Any,
        slot_mappings: Any,
        last_hidden_states: torch.Tensor,
        aux_hidden_states: Any,
        num_sampled: torch.Tensor,
        num_rejected: torch.Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        if not kwargs.get("dummy_run"):
            self.remember(input_batch, num_rejected)
        inputs = (input_batch, attn_metadata, slot_mappings, last_hidden_states, aux_hidden_states)
        return super().propose(*inputs, num_sampled, num_rejected, *args, **kwargs)

    def remember(self, batch: Any, num_rejected: torch.Tensor) -> None:
        """A loop is easy to read, but it waits for the GPU. A method meant for serving would use a kernel."""
        for row, slot in enumerate(batch.idx_mapping.tolist()):
            if batch.is_prefilling_np[row]:  # read the whole prompt: the prefix cache hides some of it
                tokens = self.req_states.all_token_ids.gpu[slot, : batch.prefill_len_np[row]]
                self.seen[slot] = 0
            else:
                start, end = batch.query_start_loc_np[row : row + 2]
                tokens = batch.input_ids[start : end - num_rejected[row]]
            self.seen[slot, tokens] = 1

    def compute_draft_logits(self, hidden_states: torch.Tensor, spec_step_idx: int) -> torch.Tensor:
        logits = self.model.compute_logits(hidden_states)
        return logits + BONUS * self.seen[self.idx_mapping[: len(logits)]].to(logits.dtype)


def register() -> None:
    register_speculative_method("echo", EchoConfig)
