"""What a source tree declares: requirements and operators' schemas, which tell the nearest release."""

from __future__ import annotations

import collections
import contextlib
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

_REQUIREMENTS = ("requirements/common.txt", "requirements/cuda.txt")
_BINDINGS = r"csrc/(?!cpu/|rocm/).*(bindings|registration|_ops)\w*\.cpp"
DESCRIBING = re.compile("|".join([r"\.gitignore", r"setup\.py", *_REQUIREMENTS, _BINDINGS]))
_DEFINITION = re.compile(r'\.def\(\s*((?:"[^"]*"\s*)+)')

# Short hashes, which start with "t" for torch's version, "r" for another requirement and "s" for a schema.
Fingerprint = frozenset[str]
_ANOTHER_TORCH = 1000  # binaries do not load under it, so it outweighs every other difference


@dataclass(frozen=True)
class Declarations:
    requirements: tuple[Requirement, ...]
    schemas: tuple[str, ...]
    ignored: tuple[str, ...]  # the patterns of its .gitignore under vllm/, which are what a build makes
    has_commit_wheels: bool  # its setup.py knows of the wheels that vLLM publishes for each commit

    def fingerprint(self) -> Fingerprint:
        schemas = (_mark("s", text.replace(" ", "")) for text in self.schemas)
        return frozenset((*map(mark_of, self.requirements), *schemas))


def declarations_in(files: Mapping[str, bytes]) -> Declarations:
    """`files` are those whose paths match DESCRIBING."""
    texts = collections.defaultdict(
        str, {name: data.decode("utf-8-sig", "replace") for name, data in files.items()}
    )
    code = re.sub(
        r"(?m)//.*$", "", "".join(text for name, text in sorted(texts.items()) if name.startswith("csrc/"))
    )
    schemas = ("".join(re.findall(r'"([^"]*)"', found)) for found in _DEFINITION.findall(code))
    return Declarations(
        tuple(item for name in _REQUIREMENTS for item in _requirements_in(texts[name])),
        tuple(text for text in schemas if "(" in text),
        tuple(re.findall(r"(?m)^/?(vllm/\S+)", texts[".gitignore"])),
        "wheels.vllm.ai" in texts["setup.py"],
    )


def mark_of(requirement: Requirement) -> str:
    name = canonicalize_name(requirement.name)
    return _mark(
        "t" if name == "torch" else "r", f"{name}{sorted(requirement.extras)}{requirement.specifier}"
    )


def distance(tree: Fingerprint, other: Fingerprint) -> int:
    """Count what differs, of the kinds of thing that the tree declares."""
    kinds = {mark[0] for mark in tree}
    return sum(_ANOTHER_TORCH if mark[0] == "t" else 1 for mark in tree ^ other if mark[0] in kinds)


def by_operator(schemas: Iterable[str]) -> dict[str, list[str]]:
    grouped: dict[str, list[str]] = {}
    for text in schemas:
        grouped.setdefault(text.partition("(")[0].strip(), []).append(text)
    return grouped


def _requirements_in(text: str) -> Iterator[Requirement]:
    for line in text.splitlines():
        with contextlib.suppress(InvalidRequirement):  # a comment, or an option for pip
            yield Requirement(re.sub(r"\s+#.*", "", line).strip())


def _mark(kind: str, text: str) -> str:
    return f"{kind}{zlib.crc32(text.encode()) >> 8:06x}"
