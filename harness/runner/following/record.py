"""The record of which places in vLLM each case enters, as it is kept between runs."""

from __future__ import annotations

import contextlib
import hashlib
import json
import lzma
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vllm_harness.errors import HarnessError
from vllm_harness.files.cache import recent_file
from vllm_harness.files.writing import write_atomically
from vllm_harness.records.probes import file_number, file_of
from vllm_harness.source.tree import Tree, joint_digest
from vllm_harness.strategies.case import Case
from vllm_harness.targets.target import Target

SHIPPED = Path(__file__).with_name("record.xz")  # of the pinned release; scripts/record_reach.py makes it
_MOST_PLACES = 200_000  # with those of trees long gone; beyond this the record starts again
_ALIKE = 0.5  # of the recorded files must be in a tree, or the record says too little about it


class Trace(NamedTuple):
    """Sets of places, as bits."""

    own: int = 0
    carried: int = 0  # what ran in its process before it, and may have left something that it uses


def key_of(suite: str, case: Case) -> str:
    """With no suite, it stands for the case without the further runs that oracles ask for."""
    return f"{suite} {hashlib.sha256(case.key().encode()).hexdigest()[:20]}"


@dataclass
class Record:
    numbers: list[int] = field(default_factory=list)  # of the places, in the order of their bits
    traces: dict[str, list[Trace]] = field(default_factory=dict)  # by a case's key, the latest first
    plans: dict[str, list[str]] = field(default_factory=dict)  # for each suite, the keys of its fixed cases

    @classmethod
    def of(cls, tree: Tree) -> Record:
        """Return what earlier runs have recorded on the tree's release, or else the shipped record."""
        files = set(map(file_number, tree.files))
        for path in (_path_for(tree.target), SHIPPED):
            with contextlib.suppress(OSError, lzma.LZMAError, ValueError, LookupError, TypeError):
                record = cls._decode(path.read_bytes())
                recorded = set(map(file_of, record.numbers))
                if len(record.numbers) < _MOST_PLACES and len(recorded & files) >= _ALIKE * len(recorded):
                    return record
        return cls()

    def save(self, target: Target) -> None:
        with contextlib.suppress(HarnessError):  # a cache that cannot be written only costs time
            write_atomically(_path_for(target), self.encode(0), durable=False)

    def encode(self, preset: int) -> bytes:
        """A line of JSON, in which a trace is two indices; then the sets of bits that those stand for."""
        indices: dict[int, int] = {}
        traces = {
            key: [[indices.setdefault(bits, len(indices)) for bits in trace] for trace in kept]
            for key, kept in sorted(self.traces.items())
        }
        head = json.dumps([self.numbers, traces, self.plans]).encode()
        sets = (bits.to_bytes(len(self.numbers) // 8 + 1, "little") for bits in indices)
        return lzma.compress(b"".join([head, b"\n", *sets]), preset=preset)

    @classmethod
    def _decode(cls, content: bytes) -> Record:
        head, _, body = lzma.decompress(content).partition(b"\n")
        numbers, traces, plans = json.loads(head)
        width = len(numbers) // 8 + 1
        sets = [int.from_bytes(body[at : at + width], "little") for at in range(0, len(body), width)]
        kept = {key: [Trace(sets[own], sets[carried]) for own, carried in old] for key, old in traces.items()}
        return cls(numbers, kept, plans)


def _path_for(target: Target) -> Path:
    """A harness that ships another record has other cases, so it starts from that one."""
    shipped = hashlib.sha256(SHIPPED.read_bytes()).hexdigest() if SHIPPED.exists() else ""
    return recent_file("reach", joint_digest([target.version, shipped]))
