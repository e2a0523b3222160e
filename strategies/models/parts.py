"""The tokenizer and processor that a case's model lacks, and the least that can stand in for them."""

from __future__ import annotations

import itertools
import re
import string
from typing import Any

from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import Config
from vllm_harness.strategies.models.sizes import has_towers

TOKENIZER = re.compile(r"tokenizer\.(json|model.*)|vocab\.(json|txt)|tekken.*\.json|.*\.(model|tiktoken)")
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
_PROCESSOR = re.compile(r"(pre)?processor_config\.json|params\.json")


def needs_tokenizer(case: EngineCase) -> bool:
    """Whether vLLM cannot start without one."""
    return reasons(case) or _has_processor(case.target_json)


def missing_parts(case: EngineCase) -> list[str]:
    """What a user's model came without, and so gets a made-up one of."""
    parts = {"tokenizer": TOKENIZER} | ({"processor": _PROCESSOR} if has_towers(case.target_json) else {})
    return [part for part, names in parts.items() if not any(map(names.fullmatch, case.model_files))]


def reasons(case: EngineCase) -> bool:
    return any("reasoning" in word for word in (*case.options, *case.arguments, case.yaml))


def _has_processor(config: Config) -> bool:
    """vLLM runs a multimodal model's processor at start-up, and LLaVA's is the one that profiles need."""
    return config.get("model_type") == "llava"


def tokenizer_files(config: Config, size: int = 0) -> dict[str, Any]:
    """With a `size`, ordinary words fill the vocabulary up to it."""
    special = ("<unk>", "<s>", "</s>", "<image>", "<think>", "</think>")
    words = {word: token for token, word in enumerate(special)} | {
        "<image>": config.get("image_token_index", 3)
    }
    ordinary = {f"w{token}": token for token in range(size) if token not in words.values()}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [
                {"id": token, "content": word, "special": True, **plain} for word, token in words.items()
            ],
            "pre_tokenizer": {"type": "Whitespace"},
            "model": {"type": "WordLevel", "vocab": words | ordinary, "unk_token": "<unk>"},
        },
        "tokenizer_config.json": {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "</s>"},
        **(_processor_files(config) if _has_processor(config) else {}),
    }


def spelling_tokenizer_files(config: Config) -> dict[str, Any]:
    """Return a byte-level tokenizer that can spell JSON. Most of its tokens are two letters."""
    files = tokenizer_files(config)
    special, added = files["tokenizer.json"]["model"]["vocab"], files["tokenizer.json"]["added_tokens"]
    size, ends = (config.get("text_config", config).get(key) for key in ("vocab_size", "eos_token_id"))
    size = size or 1024
    # The model's EOS tokens must spell nothing, or a grammar would take them for text.
    for token in ends if isinstance(ends, list) else [ends]:
        if token is not None and token < size and token not in special.values():
            special[f"<end{token}>"] = token
            added.append(added[0] | {"id": token, "content": f"<end{token}>"})
    first = string.ascii_lowercase + '{}":,-\u0120'  # a tiny vocabulary has only these; the last is a space
    singles = dict.fromkeys([*first, *map(chr, range(33, 127))])
    letters = itertools.product(string.ascii_uppercase + string.digits, string.ascii_lowercase)
    pairs = ['{"', '":', '"}', "{{", "yz", "ye", *map("".join, letters)]
    free = (token for token in range(size) if token not in special.values())
    words = dict(zip([*singles, *pairs], free, strict=False))
    merges = [" ".join(pair) for pair in pairs if pair in words]
    files["tokenizer.json"] |= {
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": special | words, "merges": merges},
    }
    return files


def _processor_files(config: Config) -> dict[str, Any]:
    vision = config.get("vision_config", {})
    side = vision.get("image_size", 336)
    return {
        "processor_config.json": {
            "processor_class": "LlavaProcessor",
            "image_token": "<image>",
            "patch_size": vision.get("patch_size", 14),
            "num_additional_image_tokens": 1,
            "vision_feature_select_strategy": "default",
        },
        "preprocessor_config.json": {
            "image_processor_type": "CLIPImageProcessor",
            # Published models state these, and vLLM does not take the class's defaults.
            "image_mean": [0.48, 0.46, 0.41],
            "image_std": [0.27, 0.26, 0.28],
            "size": {"shortest_edge": side},
            "crop_size": {"height": side, "width": side},
        },
    }
