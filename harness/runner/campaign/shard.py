"""One of several machines' parts of a search."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass

from vllm_harness.errors import HarnessError
from vllm_harness.strategies.case import Case

_MOST_SHARDS = 1000


def case_digest(case: Case) -> str:
    return hashlib.sha256(case.key().encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Shard:
    index: int = 1
    count: int = 1

    @classmethod
    def parse(cls, text: str) -> Shard:
        match = re.fullmatch(r"\s*(\d{1,4})\s*/\s*(\d{1,4})\s*", text)
        if not match or not 1 <= int(match[1]) <= int(match[2]) <= _MOST_SHARDS:
            raise HarnessError(
                f"{text!r} is not a shard; write I/N such as 2/4, with 1 <= I <= N <= {_MOST_SHARDS}"
            )
        return cls(int(match[1]), int(match[2]))

    def __str__(self) -> str:
        return f"{self.index}/{self.count}"

    def holds(self, case: Case) -> bool:
        """By the case alone, so that shards agree whatever their seeds."""
        return self.count == 1 or int(case_digest(case), 16) % self.count == self.index - 1

    def round_seed(self, seed: int, round_number: int) -> int:
        part = f"/{self}" if self.count > 1 else ""
        return int.from_bytes(hashlib.sha256(f"{seed}/{round_number}{part}".encode()).digest()[:6])


WHOLE = Shard()
