"""A case of the `run` stage as a script that needs only vLLM and a GPU."""

from __future__ import annotations

import json

from vllm_harness.reports.serve_script import invocation
from vllm_harness.reports.standalone import Ours, standalone
from vllm_harness.strategies.command_line import to_words
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.requests import USUAL_REQUESTS, have_features, ordinary_tokens
from vllm_harness.strategies.engine.runs import SHARING
from vllm_harness.strategies.gpus import GPUS

_DUMMY_DRAFT = {"speculative-config.draft_load_config.load_format": "dummy"}


def is_scriptable(case: EngineCase) -> bool:
    """The script compares the tokens of a decoder whose checkpoint transformers can write."""
    config = case.target_json
    generates = str(config.get("architectures", [""])[0]).endswith(("ForCausalLM", "LMHeadModel"))
    is_plain = not (have_features(case.requests) or case.exercises or case.real_weights)
    return (
        case.upto == "run"
        and generates
        and is_plain
        and "vocab_size" in config
        and "quantization_config" not in config
    )


def script_notes(case: EngineCase) -> list[str]:
    gpu, requests = GPUS[case.gpu], case.requests or USUAL_REQUESTS
    notes = {
        f"The case is for a {gpu.device_name} (SM{gpu.sm}). The script fails if the output is wrong.": True,
        "Its drafter gets dummy weights, so few drafts are accepted.": _has_drafter(case),
        "It leaves out the case's LoRA adapters.": (
            "enable-lora" in case.options and any(request.adapter for request in requests)
        ),
    }
    return [note for note, holds in notes.items() if holds]


def values_script(case: EngineCase) -> str:
    config = case.target_json
    call = invocation(case.replace(defaults=SHARING | _DUMMY_DRAFT if _has_drafter(case) else SHARING))
    options = {name: value for name, value in call.options.items() if name != "load-format"}
    tokens = ordinary_tokens(json.dumps(config), config["vocab_size"])
    requests = [
        {
            "prompt": request.text(number, tokens),
            "new": request.new,
            "arrives": request.arrives,
            "aborted": request.aborted and request.arrives + request.aborted,
            "allowed": tokens[: request.alphabet] or None,
        }
        for number, request in enumerate(case.requests or USUAL_REQUESTS)
    ]
    files = {path: text if isinstance(text, str) else json.dumps(text) for path, text in call.files.items()}
    words = ["--model", call.model, *to_words(options), *call.arguments]
    data = {"env": call.env, "files": files, "words": words, "requests": requests}
    heading = (
        "Serves a tiny model with seeded weights, and compares vLLM's log-probabilities with transformers'."
    )
    return standalone(heading, Ours("inside.drivers.output", "check_output"), data)


def _has_drafter(case: EngineCase) -> bool:
    return bool(case.draft) or str(case.options.get("speculative-config.method")).endswith("mtp")
