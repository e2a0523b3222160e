"""Launch commands for large models, on the GPUs that they are meant for: is each verdict the true one?

    python benchmarks/launches/run.py [--traced] [--shallow] [WORD...]

Only the commands that hold one of the words are run. Each model has its config.json, and no other file.
With --shallow, a model that should be accepted keeps only its first layers, so its memory is not judged.
"""

import argparse
import contextlib
import json
import re
import shlex
import sys
import tempfile
import time
from pathlib import Path

from checkpoints import CHECKPOINTS

from vllm_harness import Session, resolve_target
from vllm_harness.cli.try_command import serve_case
from vllm_harness.commands.trying import run_try
from vllm_harness.strategies.models.sizes import first_layers
from vllm_harness.targets.target import PINNED_RELEASE

MTP = """--speculative-config '{"method": "mtp", "num_speculative_tokens": 1}'"""
# The GPU, the command, and the refusal that a real start would meet, if any.
COMMANDS = [
    ("H100", "Llama-3.1-8B --enable-lora --max-lora-rank 32 --max-model-len 32768", ""),
    ("H100", "Llama-3.3-70B", "does not fit"),
    ("H100", "Llama-3.3-70B -tp 4", ""),
    (
        "H100",
        "Qwen3-32B -tp 2 --reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser hermes",
        "",
    ),
    ("H100", "Qwen3-32B-AWQ --max-model-len 16384", ""),
    ("H100", "Qwen3-30B-A3B --kv-cache-dtype fp8", ""),
    ("H100", "Qwen3-235B-A22B-FP8 -tp 8", ""),  # 1536 / 8 is no whole block of 128, so vLLM splits the blocks
    ("H100", "Qwen3-235B-A22B-FP8 -tp 8 --enable-expert-parallel", ""),
    ("H100", "Qwen3-Next-80B -tp 4 --max-model-len 65536", ""),
    ("H100", "Qwen3-Embedding-8B --runner pooling", ""),
    ("H100", "Qwen3-VL-8B --max-model-len 65536 --limit-mm-per-prompt.video 0", ""),
    ("H100", "Qwen3.5-35B-A3B -tp 2 --max-model-len 65536 --reasoning-parser qwen3", ""),
    ("H100", "DeepSeek-V3 -tp 8", "does not fit|No available memory"),
    ("H100", "GLM-4.5-Air -tp 4 --reasoning-parser glm45 --max-model-len 65536", ""),
    ("H100", "gpt-oss-120b -tp 2", ""),
    ("H100", "gpt-oss-20b", ""),
    ("H100", "Mixtral-8x7B -tp 2", ""),
    ("H100", "gemma-3-27b -tp 2 --max-model-len 32768", ""),
    ("H100", "gemma-4-31b -tp 2 --max-model-len 32768", ""),
    ("H100", "Llama-4-Scout -tp 8 --max-model-len 131072", ""),
    ("H100", "DeepSeek-V3.2 -tp 8 -pp 2 --max-model-len 65536", ""),
    ("H100", "DeepSeek-V4-Flash -tp 8 --enable-expert-parallel --kv-cache-dtype fp8 --block-size 256", ""),
    ("H100", "GLM-5-FP8 -tp 16 --max-model-len 65536", ""),
    ("B200", f"DeepSeek-V3 -tp 8 {MTP}", ""),
    ("B200", "Kimi-K2 -tp 8 --max-model-len 65536", ""),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--traced", action="store_true")
    parser.add_argument("--shallow", action="store_true")
    parser.add_argument("words", nargs="*")
    options = parser.parse_args()
    chosen = [item for item in COMMANDS if any(word in " ".join(item) for word in options.words or [""])]
    with Session(resolve_target(PINNED_RELEASE), jobs=1) as session:
        results = [judge(session, *item, traced=options.traced, shallow=options.shallow) for item in chosen]
    print({result: results.count(result) for result in ("true", "no verdict", "false")})
    return int("false" in results)


def judge(session, gpu, command, refusal, *, traced=False, shallow=False):
    words, began = shlex.split(command), time.monotonic()
    config = CHECKPOINTS[words[0]]
    config = first_layers(config, 1 + ("-pp" in words)) if shallow and not refusal else config
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path(words[0]).mkdir()
        Path(words[0], "config.json").write_text(json.dumps(config))
        case = serve_case(
            words, gpu=gpu, gpus=16 if {"-pp", "16"} & set(words) else 8, upto="serve", traced=traced
        )
    report, outcome = run_try(session, case)
    is_true = re.search(refusal, outcome.message) and outcome.verdict == (
        "refused" if refusal else "accepted"
    )
    result = "true" if is_true else "no verdict" if outcome.verdict == "unsupported" else "false"
    memory = {name: round(size / 2**30, 1) for name, size in report.extra.get("memory", {}).items()}
    print(f"{result}: {gpu} {command}: {outcome.verdict} {outcome.message[:200]} {memory}", end=" ")
    print([finding.id for finding in report.findings], f"{time.monotonic() - began:.0f} s", flush=True)
    return result


if __name__ == "__main__":
    sys.exit(main())
