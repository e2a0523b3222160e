"""A cache entry that is cut short or overwritten is made again."""

import json
import sqlite3

import pytest

from vllm_harness.gpu.triton import store

from ..gate.conftest import checkout, gate, harness  # noqa: F401

DAMAGES = [lambda data: data[: len(data) // 2], lambda data: data[:-9] + b"\0" * 9, lambda data: b""]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_compiled_kernel(tmp_path, monkeypatch, damage):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def in_a_new_process(made):
        monkeypatch.setattr(store, "_in_memory", {})
        return store.remembered("kernel", lambda: made)

    assert (in_a_new_process("first" * 9), in_a_new_process("second")) == ("first" * 9,) * 2
    (file,) = tmp_path.glob("*/*")
    file.write_bytes(damage(file.read_bytes()))
    assert (in_a_new_process("third"), in_a_new_process("fourth")) == ("third",) * 2


def test_all_that_the_gate_keeps(harness, checkout, toy_cache):  # noqa: F811
    def compared():
        run = harness("diff", checkout.base, checkout.path, "--only", "kernels")
        return run.status, json.dumps(run.report["set_apart"])

    checkout.edit("is over", "exceeds")
    before = compared()
    for file in (path for path in toy_cache.glob("outcomes/*") if path.stat().st_size):
        with sqlite3.connect(file) as outcomes:
            assert outcomes.execute("UPDATE outcomes SET outcome = substr(outcome, 1, 20)").rowcount
    kept = [*toy_cache.glob("reach/*"), *toy_cache.glob("probed/*"), *toy_cache.glob("blobs/*")]
    for file in [*kept, *toy_cache.glob("bytecode/**/child.*.pyc")]:
        file.write_bytes(DAMAGES[0](file.read_bytes()))
    assert compared() == before
