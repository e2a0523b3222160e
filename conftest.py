"""Hypothesis profiles, markers, and the real vLLM that tests share."""

import os

import hypothesis
import pytest

from vllm_harness.runner.session import Session
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.resolve import resolve_target
from vllm_harness.targets.target import PINNED_RELEASE

pytest_plugins = ["pytester"]
os.environ["VLLM_HARNESS_WHEELS"] = "none"  # a test that wants a commit's wheel serves it on loopback

_UNTIMED = {"deadline": None, "suppress_health_check": [hypothesis.HealthCheck.too_slow]}
hypothesis.settings.register_profile("fixed", derandomize=True, database=None, **_UNTIMED)
hypothesis.settings.register_profile("thorough", derandomize=False, max_examples=2000, **_UNTIMED)
hypothesis.settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "fixed"))


def pytest_configure(config):
    config.addinivalue_line("markers", "vllm: runs real vLLM, which is installed into the cache on first use")
    config.addinivalue_line("markers", "gpu: needs a real GPU; run by `nox -s gpu`")


def pytest_collection_modifyitems(items):
    for item in items:
        if "pinned_target" in getattr(item, "fixturenames", ()):
            item.add_marker("vllm")


@pytest.fixture(scope="session")
def pinned_target():
    return resolve_target(PINNED_RELEASE)


@pytest.fixture(scope="session")
def pinned(pinned_target):
    with Session(pinned_target, jobs=1) as session:
        yield session


@pytest.fixture(scope="module")
def planted(pinned_target, request):
    """The pinned release with the test module's `EDITS`: by file, a text to find and its replacement."""
    edits = request.module.EDITS
    texts = {file: (pinned_target.package.parent / file).read_text() for file in edits}
    assert [file for file, (old, _) in edits.items() if old not in texts[file]] == []
    edited = {file: texts[file].replace(old, new) for file, (old, new) in edits.items()}
    with Session(edited_target(pinned_target, edited), jobs=1) as session:
        yield session
