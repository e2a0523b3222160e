"""A session on the base, whose outcomes are kept between runs: they depend on content alone."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import sqlite3
import zlib
from collections.abc import Iterator
from pathlib import Path

from vllm_harness.files.cache import recent_file
from vllm_harness.records.outcome import HANG, Outcome
from vllm_harness.records.worker_spec import WorkerSpec
from vllm_harness.runner.session import Session
from vllm_harness.source.tree import Tree, joint_digest
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.plain import from_plain, to_plain
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.workers.pool import Pool


class RememberingSession(Session):
    def __init__(self, tree: Tree, options: SuiteOptions, jobs: int | None) -> None:
        super().__init__(tree.target, options, jobs)
        if not (options.plugins or options.kernel):  # their content is no part of the key
            self._pool = _RememberingPool(tree, self.jobs)


class _RememberingPool(Pool):
    """A fresh run is always made, so that no change is reported from memory."""

    def __init__(self, tree: Tree, jobs: int) -> None:
        super().__init__(tree.target, jobs)
        content = (f"{name} {digest}" for name, digest in sorted(tree.digests.items()))
        self._tree, self._path = tree, recent_file("outcomes", joint_digest([tree.surroundings(), *content]))
        self._new: dict[str, bytes] = {}
        self._stored: dict[str, bytes] = {}
        try:
            with _opened(self._path) as store:
                self._stored = dict(store.execute("SELECT key, outcome FROM outcomes"))
        except sqlite3.Error:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def run(self, spec: WorkerSpec, case: Case, timeout: float, *, fresh: bool = False) -> Outcome:
        if spec.real_gpu or case.loads_code():
            return super().run(spec, case, timeout, fresh=fresh)
        key = joint_digest([repr(spec), case.key()])
        if not fresh and key in self._stored:
            with contextlib.suppress(zlib.error, TypeError):  # a damaged entry is made again
                plain, facts = json.loads(zlib.decompress(self._stored[key]))
                return dataclasses.replace(from_plain(Outcome, plain), facts=facts)
        outcome = super().run(spec, case, timeout, fresh=fresh)
        # The machine may be the cause of these.
        if outcome.verdict != "unsupported" and not (outcome.error and outcome.error.exception == HANG):
            parts = to_plain(dataclasses.replace(outcome, facts={})), outcome.facts
            self._new[key] = zlib.compress(json.dumps(parts).encode(), 1)
        return outcome

    def close(self) -> None:
        super().close()
        if self._new and all(map(self._tree.is_as_it_was, self._tree.files)):
            with contextlib.suppress(sqlite3.Error), _opened(self._path) as store:
                store.executemany("REPLACE INTO outcomes VALUES (?, ?)", list(self._new.items()))
                store.commit()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[sqlite3.Connection]:
    with contextlib.closing(sqlite3.connect(path)) as store:
        store.execute("CREATE TABLE IF NOT EXISTS outcomes (key TEXT PRIMARY KEY, outcome BLOB)")
        yield store
