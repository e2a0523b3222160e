"""Variants of examples/echo_method.py, each with one bug. Load that plugin first, then this one."""

import torch
from echo_method import EchoConfig, EchoSpeculator
from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method


class NoLookahead(EchoConfig):
    num_lookahead_tokens = 0


class SharedDraftKV(EchoConfig):
    draft_kv_depends_on_lookahead = False


class PositionsOffByOne(EchoSpeculator):
    def _prepare_decode_inputs(self, input_batch, num_rejected, num_reqs, *args):
        super()._prepare_decode_inputs(input_batch, num_rejected, num_reqs, *args)
        self.input_buffers.positions[:num_reqs] -= 1


class KeepsRejectedDrafts(EchoSpeculator):
    def remember(self, batch, num_rejected):
        super().remember(batch, torch.zeros_like(num_rejected))


class WrongTemperature(EchoSpeculator):
    def sample_draft(self, hidden_states, positions, idx_mapping, temperature, *args, **kwargs):
        return super().sample_draft(hidden_states, positions, idx_mapping, 0.7 * temperature, *args, **kwargs)


class OutsideTheVocabulary(EchoSpeculator):
    """The last token of the vocabulary is mapped one too far, so most proposals are fine."""

    def propose(self, *args, **kwargs):
        drafts = super().propose(*args, **kwargs)
        return drafts + (drafts == self.vocab_size - 1)


class SharesNoiseWithTarget(EchoSpeculator):
    def sample_draft(self, hidden_states, positions, idx_mapping, temperature, seeds, step, cache):
        if cache is None:
            return super().sample_draft(
                hidden_states, positions, idx_mapping, temperature, seeds, step, cache
            )
        logits = self.compute_draft_logits(hidden_states, 0)
        return gumbel_sample(
            logits, idx_mapping, temperature, seeds, positions, True, False, cache.values, step
        )


def _with_speculator(speculator):
    return type("Planted", (EchoConfig,), {"speculator_class": f"{__name__}.{speculator.__name__}"})


VARIANTS = {
    "no_lookahead": NoLookahead,
    "shared_draft_kv": SharedDraftKV,
    "positions_off_by_one": _with_speculator(PositionsOffByOne),
    "keeps_rejected_drafts": _with_speculator(KeepsRejectedDrafts),
    "wrong_temperature": _with_speculator(WrongTemperature),
    "outside_the_vocabulary": _with_speculator(OutsideTheVocabulary),
    "shares_noise": _with_speculator(SharesNoiseWithTarget),
}


def register():
    for name, config in VARIANTS.items():
        register_speculative_method(name, config)
