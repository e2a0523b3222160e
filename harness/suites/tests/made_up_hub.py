"""A Hub cache in which each model that a tree's tests name, and that the user lacks, is a made-up one.

Many of vLLM's unit tests fetch a config or a tokenizer only to have one. A made-up model has both, and no
weights. A test that fails with it proves nothing, unless the base passes with the very same files.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from vllm_harness.records.testing import MADE_UP_REVISION
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.models.parts import BYTE_LEVEL, tokenizer_files

_REPOSITORY = re.compile(rb"""["'](\w[\w.-]{1,60}/\w[\w.-]{1,90}|gpt2)["']""")
_MARKUP = re.compile(r"""["'](<[^\s<>"'{}()\\]{2,40}>|\[/?[A-Z_]{4,30}\])["']""")
# The first of these that matches a model's name chooses its profile.
_FAMILIES = {
    "llava": "multimodal",
    "deepseek-(v[23]|r1(?!.*distill))": "mla",
    "qwen3-next": "hybrid",
    "mamba": "mamba",
    r"moe|mixtral|-a\d": "moe",
    "qwen": "qwen3",
    "gemma": "interleaved",
    "bert|bge|e5-|minilm": "pooling",
    "": "dense",
}
_SIZES = {"vocab_size": 151_936, "max_position_embeddings": 40_960}  # tests use real ids and lengths
_CHAT_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role }}: {{ turn.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_made_up_hub(folder: Path, users: Path, tests: Iterable[bytes], parsers: Iterable[str]) -> None:
    """Fill `folder` with links to the models of the cache `users`, and to made-up ones for the rest.

    `tests` and `parsers` are source texts. The tokenizers have a token for each tag that a parser names,
    with any field of an f-string left empty.
    """
    folder.mkdir()
    for own in users.glob("*--*"):
        if any(own.glob("snapshots/*/*")):
            (folder / own.name).symlink_to(own.absolute())
    tags = sorted({tag for text in parsers for tag in _MARKUP.findall(re.sub(r"\{[\w.]*\}", "", text))})
    for profile in _FAMILIES.values():
        _write_model(folder / "made-up" / profile, profile, tags)
    for name in {name.decode() for text in tests for name in _REPOSITORY.findall(text)}:
        profile = next(profile for words, profile in _FAMILIES.items() if re.search(words, name.lower()))
        if not (link := folder / f"models--{name.replace('/', '--')}").exists():
            link.symlink_to(folder / "made-up" / profile)


def _write_model(repository: Path, profile: str, tags: list[str]) -> None:
    config = PROFILES[profile]
    config = config | ({"text_config": config["text_config"] | _SIZES} if "text_config" in config else _SIZES)
    files = tokenizer_files(config) | {"config.json": config}
    files["tokenizer.json"] = _spelling_anything(files["tokenizer.json"], tags)
    files["tokenizer_config.json"] |= {"bos_token": "<s>", "chat_template": _CHAT_TEMPLATE}
    (snapshot := repository / "snapshots" / MADE_UP_REVISION).mkdir(parents=True)
    for name, content in files.items():
        (snapshot / name).write_text(json.dumps(content))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(MADE_UP_REVISION)


def _spelling_anything(tokenizer: dict[str, Any], tags: list[str]) -> dict[str, Any]:
    """Return the tokenizer with a token for each byte, and for each tag."""
    special = tokenizer["model"]["vocab"]
    free = (token for token in itertools.count() if token not in special.values())
    words = special | dict(
        zip([*_bytes_as_letters(), *(tag for tag in tags if tag not in special)], free, strict=False)
    )
    model = tokenizer["added_tokens"][0]
    added = {item["content"]: item for item in tokenizer["added_tokens"]}
    # Parsers read their tags in text from which special tokens have been dropped.
    added |= {
        tag: model | {"id": words[tag], "content": tag, "special": False} for tag in tags if tag != "</s>"
    }
    return tokenizer | {
        "added_tokens": sorted(added.values(), key=lambda item: item["id"]),
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": words, "merges": []},
    }


def _bytes_as_letters() -> Iterator[str]:
    """Yield the 256 characters in which byte-level tokenizers write bytes."""
    return map(chr, (*range(33, 127), *range(161, 173), *range(174, 324)))
