"""A driver that serves a tiny model with seeded weights, and raises if transformers disagrees with vLLM."""

from __future__ import annotations

import itertools
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from vllm_harness.inside.engine.values.seeding import seed_model


def _write_model(files: dict[str, str], folder: str) -> Any:
    os.chdir(tempfile.mkdtemp())
    for path, text in files.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(text)
    config = transformers.AutoConfig.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.float32, attn_implementation="eager"
    )
    seed_model(model.eval().requires_grad_(False))
    model.save_pretrained("saved")
    Path("saved/model.safetensors").rename(Path(folder, "model.safetensors"))
    return model


def _serve(words: list[str], requests: list[dict[str, Any]]) -> tuple[Any, dict[str, Any]]:
    from vllm import EngineArgs, LLMEngine, SamplingParams
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parsed = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(words)
    engine, outputs = LLMEngine.from_engine_args(EngineArgs.from_cli_args(parsed)), dict[str, Any]()
    longest = engine.vllm_config.model_config.max_model_len - 1
    for step in itertools.count():
        for name, request in enumerate(requests):
            if step == request["arrives"]:
                prompt = request["prompt"][: max(1, longest - request["new"])]
                options = {"max_tokens": request["new"], "allowed_token_ids": request["allowed"]}
                greedy = SamplingParams(
                    temperature=0, logprobs=8, ignore_eos=True, detokenize=False, **options
                )
                engine.add_request(str(name), {"prompt_token_ids": prompt}, greedy)
            elif request["aborted"] and step == request["aborted"]:
                engine.abort_request([str(name)])
        if engine.has_unfinished_requests():
            outputs.update((output.request_id, output) for output in engine.step())
        elif step >= max(request["arrives"] for request in requests):
            break
    return engine.vllm_config, outputs


def check_output(
    env: dict[str, str], files: dict[str, str], words: list[str], requests: list[dict[str, Any]]
) -> None:
    """`words` are the engine's arguments, and begin with --model and its folder."""
    os.environ.update(env)
    model = _write_model(files, words[1])
    config, outputs = _serve(words, requests)
    texts = {name: [*item.prompt_token_ids, *item.outputs[0].token_ids] for name, item in outputs.items()}

    def scores(dtype: torch.dtype) -> dict[str, torch.Tensor]:
        for weight in model.parameters():
            weight.data = weight.data.to(dtype)
        logits = {
            name: model(torch.tensor([text]), use_cache=False).logits[0] for name, text in texts.items()
        }
        return {name: rows.float().log_softmax(1) for name, rows in logits.items()}

    dtype = torch.float16 if config.model_config.dtype == torch.float32 else config.model_config.dtype
    exact, coarse = scores(torch.float32), scores(dtype)
    allowed = 2 * max(float((exact[name] - coarse[name]).abs().max()) for name in texts)
    if "fp8" in f"{config.cache_config.cache_dtype} {config.model_config.quantization}":
        allowed *= torch.finfo(torch.float8_e4m3fn).eps / torch.finfo(dtype).eps
    wrong = []
    for name, output in outputs.items():
        for at, row in enumerate(output.outputs[0].logprobs, len(output.prompt_token_ids) - 1):
            gaps = [abs(item.logprob - float(exact[name][at, token])) for token, item in row.items()]
            if not all(gap <= allowed for gap in gaps):
                wrong.append(f"request {name}, after position {at}: off by {max(gaps):.3g}")
    assert not wrong, f"rounding explains up to {allowed:.3g}; " + "; ".join(wrong)
    print(f"vLLM agrees with transformers within {allowed:.3g}")
