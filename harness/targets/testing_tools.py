"""Finds the packages that vLLM's tests need before any of them can run."""

from __future__ import annotations

import re
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

_USUAL = ("pytest", "pytest-asyncio", "pytest-forked", "pytest-timeout", "tblib")
_SHARED_BY_TESTS = ("tests/conftest.py", "tests/utils.py")


def tools_for_tests(folder: Path) -> list[Requirement]:
    """Return pytest and its plugins, and whichever of a tree's test requirements its shared files import."""

    def found(pattern: bytes, paths: list[Path]) -> set[str]:
        texts = (path.read_bytes() for path in paths if path.is_file())
        return {canonicalize_name(name.decode()) for text in texts for name in re.findall(pattern, text)}

    imported = found(rb"(?m)^(?:from|import) (\w+)", [folder / name for name in _SHARED_BY_TESTS])
    # vLLM's clean-up imports Ray when it is told to end it, which some folders ask after every test.
    imported |= found(rb"shutdown_(ray)=True", sorted(folder.glob("tests/*/conftest.py")))
    listed = found(
        rb"(?m)^\w[\w.-]*", [folder / "requirements" / name for name in ("test.in", "test/cuda.in")]
    )
    return [Requirement(name) for name in sorted({*_USUAL, *(imported & listed)})]
