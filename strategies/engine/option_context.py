"""What an option needs around it to mean anything, guessed from the words of its name."""

from __future__ import annotations

import re

from vllm_harness.strategies.engine.factors import DCP, DP, EP, PP, TP, Change, speculation
from vllm_harness.strategies.engine.profiles import METHOD_DRAFTS


def _model(name: str) -> Change:
    return Change(fields={"model": name})


_CONTEXTS = {
    r"lora": Change({"enable-lora": True}),
    r"pooler": _model("pooling"),
    r"\bmm\b|encoder|video|language model": _model("multimodal"),
    r"mamba|gdn|ssm|hybrid kv": _model("hybrid"),
    r"moe|expert|eplb|all2all|\bep\b|dbo": _model("moe"),
    r"eplb": Change({TP: 2, EP: True, "enable-eplb": True}),
    r"all2all|dbo|elastic|expert placement": Change({DP: 2, EP: True}),
    r"mla": _model("mla"),
    r"sliding|\bswa\b": _model("sliding"),
    r"\bd?cp\b": Change({TP: 2, DCP: 2}, fields={"model": "mla"}),
    r"data parallel (?!size$)|\bdp\b": Change({DP: 2}),
    r"\bpp\b": Change({PP: 2}),
}

# These make an engine talk to other processes or take over the allocator, which no simulated start can do.
_CONFIG_ONLY = re.compile(
    r"transfer|events|kv offload|simple kv|elastic|fault tolerance|\bray\b|numa|sleep|cumem|extensible"
    r"|profiler|watchdog|trace function|checkpoint prepare|hisparse|engram|rust"
    r"|processor cache type|executor backend"
)


def _words(name: str) -> str:
    return re.sub(r"[-_.]", " ", name.lower())


def context_for(name: str) -> list[Change]:
    words = _words(name)
    changes = [change for pattern, change in _CONTEXTS.items() if re.search(pattern, words)]
    if words.startswith("speculative config"):
        words = words.replace("prompt lookup", "ngram")
        method = next((method for method in METHOD_DRAFTS if method in words), "eagle3")
        changes += [speculation(method), *([_model("mla")] if method == "mtp" else [])]
    return changes


def can_be_built(name: str) -> bool:
    return not _CONFIG_ONLY.search(_words(name))
