"""From what a user types as MODEL to a name, a config.json and the small files beside it."""

from __future__ import annotations

import functools
import json
import re
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, cast

from vllm_harness.errors import HarnessError
from vllm_harness.files.hub import Repository
from vllm_harness.files.reading import read_json
from vllm_harness.strategies.credentials import redacted, without_known_secrets
from vllm_harness.strategies.engine.carried import MOST_BYTES, Files, packed
from vllm_harness.strategies.engine.outlines import OUTLINE, outline_of
from vllm_harness.strategies.engine.profiles import PROFILES, Config
from vllm_harness.strategies.plain import Json, Table

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_ARCHITECTURE = re.compile(r"[A-Z]\w+")
_READERS = 8  # of headers at a time; a checkpoint on the Hub may have hundreds of files
_MOST_PACKED_BYTES = 24 << 20  # so that a saved finding stays within what `replay` reads
# In a vocabulary, "password" is a word like any other, so these are taken as they are.
_VOCABULARY = re.compile(
    r"(tokenizer|vocab|added_tokens|normalizer|tekken.*)\.json|(vocab|merges)\.txt"
    r"|.*\.(model|tiktoken)|tokenizer\.model\.v\d+|.*\.safetensors\.index\.json"
)
_WEIGHTS = re.compile(r"\w[\w.-]*\.safetensors")
_SETTINGS = re.compile(
    r"(\d+_\w+/|\w*tokenizer/|\w*chat_templates/)?"
    r"(\w*(config|params|template|special_tokens_map|modules)\w*\.json|[\w-][\w.-]*\.jinja)"
)
_SPECIAL_TOKENS = re.compile(r"content|[be]o[a-z]_token|\w*special_tokens")
_SECRET_TABLE = re.compile(r"secret|passw|credential|auth", re.IGNORECASE)
_CODE = re.compile(r"\w+\.py")
# vLLM tells Mistral's format by the name of the weights. This is a whole safetensors file, with no tensor.
_MISTRAL_WEIGHTS, _NO_TENSORS = re.compile(r"consolidated[\w.-]*\.safetensors"), b"\2\0\0\0\0\0\0\0{}"


class Model(NamedTuple):
    name: str
    config: Config  # none for a profile, or for a model in Mistral's format
    files: Files


def is_architecture(model: str) -> bool:
    """Whether it can only be the name of a class in vLLM's registry."""
    return bool(_ARCHITECTURE.fullmatch(model)) and not Path(model).exists()


def read_model(model: str) -> tuple[str, Config]:
    """A profile's name with no config, or a name that is no profile's with the whole config."""
    name, config, files = read_whole_model(model, only_config=True)
    if files:
        raise HarnessError(f"vLLM cannot read the config.json of {model}: save it as UTF-8 without a BOM")
    return name, config


def read_whole_model(
    model: str,
    *,
    code: bool = False,
    revision: str = "main",
    token: str = "",
    only_config: bool = False,
    weights: bool = False,
) -> Model:
    """With `code`, its Python files too. With `weights`, the outline of each safetensors file."""
    path = Path(model).expanduser()
    if path.is_file():
        beside = path.name == "config.json" and not only_config
        name, (config, own) = path.absolute().parent.name, _read_config(path)
        files = read_folder(path.parent, code=code, weights=weights) if beside else {}
    elif (path / "config.json").exists() or ((path / "params.json").exists() and not only_config):
        name = path.resolve().name if path.name in ("", "..") else path.name
        files = {} if only_config else read_folder(path, code=code, weights=weights)
        config, own = _read_config(path / "config.json") if (path / "config.json").exists() else ({}, {})
    elif model in PROFILES:
        return Model(model, {}, {})
    elif path.is_dir():
        raise HarnessError(f"{model} holds no config.json")
    elif is_architecture(model):
        raise HarnessError(
            f"the model {model!r} is not a folder; only the models suite takes an architecture"
        )
    elif HUB_ID.fullmatch(model):
        name, repository = model, Repository(model, revision, token)
        names = set(repository.names())
        config, own = _download_config(repository) if "config.json" in names else ({}, {})
        files = (
            {}
            if only_config
            else _small_files(
                names - {"config.json"}, repository.read, code, repository.read_start if weights else None
            )
        )
    else:
        raise HarnessError(
            f"the model {model!r} is not a folder with a config.json, "
            f"a Hub id or a profile ({', '.join(PROFILES)})"
        )
    if not config and "params.json" not in files:
        raise HarnessError(f"the config.json of {model} is empty or missing")
    files.pop("config.json", None)
    return Model(f"{name}-folder" if name in PROFILES or not name else name, config, files | own)


def _read_config(path: Path) -> tuple[Config, Files]:
    """Return its content, and the file as well if its encoding could matter to vLLM."""
    config, encoding = read_json(path), json.detect_encoding(read_bytes(path))
    as_saved = {"config.json": packed(json.dumps(redacted(config)).encode(encoding))}
    return config, {} if encoding == "utf-8" else as_saved


def read_folder(folder: Path, *, code: bool = False, weights: bool = False) -> Files:
    paths = [*folder.glob("*"), *folder.glob("*/*")]
    names = [str(path.relative_to(folder)) for path in paths if path.is_file()]
    start = (lambda name, count: read_start(folder / name, count)) if weights else None
    return _small_files(names, lambda name: read_bytes(folder / name), code, start)


def read_repository(name: str, *, code: bool = False, token: str = "") -> Files:
    repository = Repository(name, token=token)
    if files := _small_files(repository.names(), repository.read, code):
        return files
    raise HarnessError(f"{name} on the Hub has none of the files of a model or a tokenizer")


def read_bytes(path: Path) -> bytes:
    return read_start(path, MOST_BYTES + 1)[1]


def read_start(path: Path, count: int) -> tuple[int, bytes]:
    """Return a file's size, and its first bytes."""
    try:
        with path.open("rb") as stream:
            return path.stat().st_size, stream.read(count)
    except OSError as error:
        raise HarnessError(f"cannot read {path}: {error.strerror}") from None


def weights_folder(model: str, *, revision: str, token: str) -> Path:
    """Return the folder with a model's checkpoint. That of a Hub id is downloaded into the Hub's cache."""
    path = Path(model).expanduser().absolute()
    folder = path.parent if path.is_file() else path
    if not folder.is_dir() and HUB_ID.fullmatch(model):
        folder = Repository(model, revision, token).download(["*.json", "*.safetensors"])
    if not any(folder.glob("*.safetensors")):
        raise HarnessError(f"--real-weights needs a checkpoint in safetensors files, and {model} has none")
    return folder


def without_secrets(name: str, content: bytes) -> bytes:
    if len(content) > MOST_BYTES:
        raise HarnessError(f"{name}: larger than the limit of {MOST_BYTES >> 20} MiB")
    if _VOCABULARY.fullmatch(name.rpartition("/")[2]):
        return content
    text = content.decode(errors="surrogateescape")
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return without_known_secrets(text).encode(errors="surrogateescape")
    clean = _clean(data)
    return content if clean == data else json.dumps(clean).encode()


def _clean(data: Json, key: str = "") -> Json:
    """A special token is no secret. Nor is `token = x` in a template, which must keep working."""
    if isinstance(data, dict) and not _SECRET_TABLE.search(key):
        return {name: _clean(item, name) for name, item in data.items()}
    if "template" in key or _SPECIAL_TOKENS.fullmatch(key):
        return json.loads(without_known_secrets(json.dumps(data)))  # type: ignore[no-any-return]
    return cast(Table, redacted({key: data}))[key]


def _small_files(
    names: Iterable[str],
    read: Callable[[str], bytes],
    code: bool,
    start: Callable[[str, int], tuple[int, bytes]] | None = None,
) -> Files:
    """Only what a loader is known to read, since a folder may hold anything."""
    files: Files = {}
    names = sorted(names)
    if start:
        shards = list(filter(_WEIGHTS.fullmatch, names))
        with ThreadPoolExecutor(_READERS) as pool:
            outlines = pool.map(lambda name: packed(outline_of(functools.partial(start, name))), shards)
            files |= {name + OUTLINE: outline for name, outline in zip(shards, outlines, strict=True)}
    for name in names:
        is_vocabulary = _VOCABULARY.fullmatch(name) and re.fullmatch(r"\w[\w.-]*", name)
        if _MISTRAL_WEIGHTS.fullmatch(name) and not start:
            files["consolidated.safetensors"] = packed(_NO_TENSORS)
        elif is_vocabulary or _SETTINGS.fullmatch(name) or (code and _CODE.fullmatch(name)):
            files[name] = packed(without_secrets(name, read(name)))
    if sum(map(len, files.values())) > _MOST_PACKED_BYTES:
        largest = max(files, key=lambda name: len(files[name]))
        raise HarnessError(
            f"the model's small files pack to over {_MOST_PACKED_BYTES >> 20} MiB; see {largest}"
        )
    return files


def _download_config(repository: Repository) -> tuple[Config, Files]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.json")
        file.write_bytes(repository.read("config.json"))
        return _read_config(file)
