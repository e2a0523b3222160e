"""Hypothesis profiles, markers, and the real vLLM that tests share."""

import os

import hypothesis
import pytest

from vllm_harness.runner.session import Session
from vllm_harness.targets.resolve import resolve_target
from vllm_harness.targets.target import PINNED_RELEASE

pytest_plugins = ["pytester"]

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
