"""Bugs planted in the example plugin and in the list of methods, and sampler bugs that vLLM shipped."""

from bug import Bug

from vllm_harness.targets.target import PINNED_RELEASE

PLUGINS = ("--plugin", "examples/echo_method.py", "--plugin", "benchmarks/rediscover/planted_methods.py")
PLANTED = {
    "no_lookahead": "writes KV outside",
    "shared_draft_kv": "fresh prefill.*enable-prefix-caching",
    "positions_off_by_one": "positions are out of step",
    "keeps_rejected_drafts": "fresh prefill",
    "wrong_temperature": "at the request's temperature",
    "outside_the_vocabulary": "outside the vocabulary",
    "shares_noise": "noise that verification uses",
}

CONFIG = "vllm/config/speculative.py"
DECLARED = (CONFIG, "SpeculativeMethod = Literal[", 'SpeculativeMethod = Literal["novel",')
DRAFT_BASED = (
    CONFIG,
    'in ("eagle", "eagle3", "dflash", "dspark"):',
    'in ("novel", "eagle", "eagle3", "dflash", "dspark"):',
)
LIKE_EAGLE = (CONFIG, 'return self.method in ("eagle", ', 'return self.method in ("novel", "eagle", ')


def new_method(name, pattern, *edits):
    return Bug(name, "speculative", pattern, "0.30.0", "0.29.0", ("--method", "novel"), edits)


BUGS = [
    *(
        Bug(name, "speculative", pattern, PINNED_RELEASE, arguments=(*PLUGINS, "--method", name))
        for name, pattern in PLANTED.items()
    ),
    new_method("no_speculator", "fail-open.*has no speculator", DECLARED, DRAFT_BASED),
    new_method("borrowed_speculator", "fail-open.*another method's", DECLARED, DRAFT_BASED, LIKE_EAGLE),
    Bug("54282", "speculative", "target's distribution.*standard verification, prob", "0.28.0", "0.29.0"),
    Bug("50939", "speculative", "block verification.*(-1|placeholders)", "0.27.1", "0.28.0"),
]
