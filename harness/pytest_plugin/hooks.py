"""Options, fixtures and collection. Every pytest run loads this, so it imports nothing of ours up front."""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from vllm_harness.pytest_plugin.context import Context
    from vllm_harness.records.outcome import Outcome
    from vllm_harness.runner.session import Session
    from vllm_harness.strategies.case import Case


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("vllm-harness", "vllm-harness (defaults come from [tool.vllm-harness])").addoption
    add("--vllm", metavar="TARGET", help="A release number, an environment, a source tree or PATH@GITREF.")
    add("--vllm-base", metavar="TARGET", help="Lends a source tree its compiled parts and dependencies.")
    add("--vllm-suites", metavar="SUITE,...", help="Add these suites of `check` as tests, or all.")
    add("--vllm-device", choices=("cpu", "cuda"), help="Where kernels and models run.")
    add(
        "--vllm-fail-on",
        choices=("wrong-output", "outage", "rough-edge"),
        help="The mildest severity of a finding that fails a test.",
    )
    add("--vllm-plugin", metavar="MODULE", action="append", help="A module or .py file to load into vLLM.")
    add(
        "--vllm-known",
        metavar="FILE|none",
        action="append",
        help="Add a list of known findings, or use none.",
    )


def _context(config: pytest.Config) -> Context:
    from vllm_harness.pytest_plugin.context import context_of

    return context_of(config)


@pytest.fixture(scope="session")
def vllm_session(pytestconfig: pytest.Config) -> Session:
    """The target's workers, shared by all tests of this process."""
    return _context(pytestconfig).session()


@pytest.fixture(scope="session")
def vllm_run(pytestconfig: pytest.Config) -> Callable[[Case], Outcome]:
    """Runs a case on the target, and gives its outcome."""
    return _context(pytestconfig).run


@pytest.fixture(scope="session")
def vllm_check(pytestconfig: pytest.Config) -> Callable[[Case], Outcome]:
    """Like `vllm_run`, and fails the test if an oracle sees a defect that is not known."""
    return _context(pytestconfig).check


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    # The cheap tests keep a repository's other TOML files from loading the harness.
    if not (
        file_path.suffix.lower() == ".toml"
        and file_path.name != "pyproject.toml"
        and (file_path.parent.name == "vllm-goldens" or _names_goldens(parent.config))
        and _context(parent.config).is_golden(file_path)
    ):
        return None
    from vllm_harness.pytest_plugin.items import GoldenFile

    return GoldenFile.from_parent(parent, path=file_path)


def _names_goldens(config: pytest.Config) -> bool:
    starts = (config.invocation_params.dir, config.rootpath)
    files = {folder / "pyproject.toml" for start in starts for folder in (start, *start.parents)}
    texts = (file.read_bytes().replace(b"\0", b"") for file in files if file.is_file())  # UTF-16 has zeros
    return any(
        re.search(rb"(?is)tool\.[\"']?vllm.harness.*goldens|vllm.harness\s*=.*goldens", text)
        for text in texts
    )


@pytest.hookimpl(tryfirst=True)  # before -k and -m choose among the items
def pytest_collection_modifyitems(
    session: pytest.Session, config: pytest.Config, items: list[pytest.Item]
) -> None:
    if names := config.getoption("--vllm-suites"):
        from vllm_harness.pytest_plugin.items import suite_items

        items += suite_items(session, names)
