"""A plugin whose methods break the engine around them. Load examples/echo_method.py first."""

import ctypes
import threading

import torch
from echo_method import EchoConfig, EchoSpeculator
from vllm.triton_utils import tl, triton
from vllm.v1.core.sched import scheduler
from vllm.v1.worker.gpu.spec_decode import rejection_sampler
from vllm.v1.worker.gpu.spec_decode.speculator_config import register_speculative_method


def _verify_with(change_logits=None, change_result=None):
    verify = rejection_sampler.rejection_sample

    def changed(logits, *args, **kwargs):
        result = verify(change_logits(logits) if change_logits else logits, *args, **kwargs)
        return change_result(*result) if change_result else result

    rejection_sampler.rejection_sample = changed


class ShiftsTheTarget(EchoSpeculator):
    def load_model(self, target):
        super().load_model(target)
        _verify_with(change_logits=lambda logits: logits.roll(1, -1))


class RefusesEverything(EchoSpeculator):
    def load_model(self, target):
        super().load_model(target)
        _verify_with(change_result=lambda tokens, counts: (tokens, counts.clamp(max=1)))


class RunsPastStops(EchoSpeculator):
    def load_model(self, target):
        super().load_model(target)
        check_stop = scheduler.check_stop
        scheduler.check_stop = lambda request, limit: (
            request.num_output_tokens >= request.max_tokens and check_stop(request, limit)
        )


class StaysOnAnIndex(EchoSpeculator):
    """Positions and lengths agree with each other, and the second draft overwrites the first."""

    def _prepare_decode_inputs(self, input_batch, num_rejected, num_reqs, *args):
        super()._prepare_decode_inputs(input_batch, num_rejected, num_reqs, *args)
        self.input_buffers.positions[:num_reqs] -= 1
        self.input_buffers.seq_lens[:num_reqs] -= 1


class Raises(EchoSpeculator):
    def remember(self, batch, num_rejected):
        return {}["missing"]


class NeedsItsProcess(EchoSpeculator):
    """It is sound. Like DeepGEMM's compiler, it has a thread, which a fork leaves behind."""

    def load_model(self, target):
        super().load_model(target)
        self.helper = threading.Thread(target=threading.Event().wait, daemon=True)
        self.helper.start()

    def remember(self, batch, num_rejected):
        assert self.helper.is_alive()
        return super().remember(batch, num_rejected)


class GivesUpLate(EchoSpeculator):
    def remember(self, batch, num_rejected):
        raise NotImplementedError("this batch is not supported")


class Segfaults(EchoSpeculator):
    def remember(self, batch, num_rejected):
        ctypes.string_at(0)


@triton.jit
def _clear(flags, count: tl.constexpr):
    tl.store(flags + tl.arange(0, count), 0)


class OverrunsABuffer(EchoSpeculator):
    def remember(self, batch, num_rejected):
        _clear[(1,)](torch.zeros(128, device="cuda"), 256)


class NeedsARank(EchoSpeculator):
    def load_model(self, target):
        if not hasattr(self.draft_model_config.hf_config, "echo_rank"):
            raise ValueError("the draft's config.json has no echo_rank")
        super().load_model(target)


def register():
    for kind in EchoSpeculator.__subclasses__():
        if kind.__module__ == __name__:
            config = type("Config", (EchoConfig,), {"speculator_class": f"{__name__}.{kind.__name__}"})
            register_speculative_method(kind.__name__, config)
