"""A plugin that makes the mistakes of someone who adds a method to a checkout."""

from typing import Literal

from vllm.config import speculative
from vllm.v1.worker.gpu.spec_decode import speculator_config
from vllm.v1.worker.gpu.spec_decode.ngram.config import NgramSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.suffix.config import SuffixSpeculatorConfig


class Hollow(speculator_config.SpeculatorConfig):
    base_method = "hollow"


class Brittle(NgramSpeculatorConfig):
    base_method = "brittle"

    @classmethod
    def apply_options(cls, spec):
        cls.width = [1, 2, 4][spec.num_speculative_tokens]


def register():
    speculative.SpeculativeMethod = Literal[speculative.SpeculativeMethod, "hollow", "borrower", "brittle"]
    paths = speculator_config._CONFIG_BY_METHOD
    paths.update(hollow=f"{__name__}.Hollow", brittle=f"{__name__}.Brittle", borrower=paths["ngram"])
    del paths[SuffixSpeculatorConfig.base_method]
