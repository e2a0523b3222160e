"""The shadow of the KV cache: which fingerprint was written to each slot, and by whom."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable

from vllm_harness.inside.scheduler.breach import Broken
from vllm_harness.inside.scheduler.sequence import Sequence
from vllm_harness.records.facts.scheduler import Promise
from vllm_harness.strategies.scheduler.case import Layer

NULL_BLOCK = 0
JUNK = 0  # no fingerprint
Checkpoint = Callable[[int, int], tuple[int, int] | None]  # from a chunk's ends to a column and a length


class Pool:
    """All groups share it, so a block holds the data of one group at a time."""

    def __init__(self, blocks: int) -> None:
        self.owners: list[Group | None] = [None] * blocks
        self.pages: list[list[int]] = [[] for _ in range(blocks)]
        self.writers = [""] * blocks
        self.written: set[int] = set()  # in this step

    def wipe(self, block: int) -> None:
        self.owners[block] = None
        self.written.add(block)

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        sources = [
            (self.owners[source], list(self.pages[source]), self.writers[source]) for source, _ in pairs
        ]
        for (_, block), source in zip(pairs, sources, strict=True):
            self.owners[block], self.pages[block], self.writers[block] = source
            self.written.add(block)


class Group(ABC):
    """Layers that share a block table."""

    def __init__(self, pool: Pool, index: int, block_size: int, slots: int) -> None:
        self.pool, self.index, self.block_size, self._slots = pool, index, block_size, slots

    @abstractmethod
    def verify(self, sequence: Sequence, end: int, promise: Promise) -> None:
        """What the tokens from `sequence.computed` up to `end` read must be the sequence's own."""

    @abstractmethod
    def load(self, sequence: Sequence, start: int, end: int, valid: int) -> list[int]:
        """A connector's write, which is junk from `valid` on. Returns the blocks."""

    def _page_to_write(self, sequence: Sequence, column: int) -> list[int]:
        table, pool = sequence.tables[self.index], self.pool
        if column >= len(table) or not NULL_BLOCK < (block := table[column]) < len(pool.pages):
            detail = f"request {sequence.name} writes to entry {column} of {table}, in group {self.index}"
            raise Broken("writes", "a step writes where no block was allocated", detail)
        return self._claimed(sequence, block)

    def _claimed(self, sequence: Sequence, block: int) -> list[int]:
        pool = self.pool
        if pool.owners[block] is not self:
            pool.owners[block], pool.pages[block] = self, [JUNK] * self._slots
        pool.writers[block] = sequence.name
        pool.written.add(block)
        return pool.pages[block]

    def _stale(self, sequence: Sequence, column: int, what: str, promise: Promise) -> Broken:
        table, pool = sequence.tables[self.index], self.pool
        block = table[column] if column < len(table) else NULL_BLOCK
        if block == NULL_BLOCK:
            found = "where its table has no block"
        elif pool.owners[block] is None:
            found = f"in block {block}, which is blank or stale"
        else:
            found = f"in block {block}, where request {pool.writers[block]} last wrote something else"
        cause = "a step reads the wrong slot" if promise == "reads" else "a slot that is still needed is lost"
        return Broken(promise, cause, f"request {sequence.name} needs {what} of group {self.index} {found}")


class AttentionGroup(Group):
    def __init__(self, pool: Pool, index: int, block_size: int, layers: list[Layer]) -> None:
        super().__init__(pool, index, block_size, block_size)
        self.sees_all = any(layer.kind == "full" for layer in layers)
        self._layers = layers

    def first_read(self, position: int) -> int:
        if self.sees_all:
            return 0
        return min(
            max(0, position - layer.span + 1) if layer.kind == "sliding" else position - position % layer.span
            for layer in self._layers
        )

    def write(self, sequence: Sequence, start: int, values: list[int]) -> None:
        size = self.block_size
        column, offset = divmod(start, size)
        while values:
            part, values = values[: size - offset], values[size - offset :]
            self._page_to_write(sequence, column)[offset : offset + len(part)] = part
            column, offset = column + 1, 0

    def verify(self, sequence: Sequence, end: int, promise: Promise) -> None:
        size, first, table = self.block_size, self.first_read(sequence.computed), sequence.tables[self.index]
        owners, pages, skipped = self.pool.owners, self.pool.pages, first % self.block_size
        held: list[int] = []
        for block in table[first // size : -(-end // size)]:
            held += pages[block] if owners[block] is self else [JUNK] * size
        if held[skipped : skipped + end - first] != sequence.prints[first:end]:
            held = [JUNK] * (first - skipped) + held + [JUNK] * end
            at = next(at for at in range(first, end) if held[at] != sequence.prints[at])
            raise self._stale(sequence, at // size, f"token {at}", promise)

    def load(self, sequence: Sequence, start: int, end: int, valid: int) -> list[int]:
        size, table, blocks = self.block_size, sequence.tables[self.index], []
        values = sequence.prints[:valid] + [JUNK] * (end - valid)
        for column in range(start // size, -(-end // size)):
            if self.sees_all or table[column : column + 1] != [NULL_BLOCK]:  # or it is behind the window
                first = max(start, column * size)
                self.write(sequence, first, values[first : min(end, (column + 1) * size)])
                blocks.append(table[column])
        return blocks


class MambaGroup(Group):
    """A block holds one state. They move as vLLM's runner moves them, in each cache mode."""

    def __init__(self, pool: Pool, index: int, block_size: int, mode: str, checkpoint: Checkpoint) -> None:
        super().__init__(pool, index, block_size, 1)
        self._mode, self._checkpoint = mode, checkpoint

    def _column(self, length: int) -> int:
        return 0 if self._mode == "none" else (length - 1) // self.block_size

    def _save(self, sequence: Sequence, column: int, length: int) -> None:
        self._page_to_write(sequence, column)[0] = sequence.prints[length - 1]

    def _save_for_reuse(self, sequence: Sequence, column: int, length: int) -> None:
        """The scheduler declines such a state by leaving the null block there."""
        if sequence.tables[self.index][column : column + 1] != [NULL_BLOCK]:
            self._save(sequence, column, length)

    def verify(self, sequence: Sequence, end: int, promise: Promise) -> None:
        if length := sequence.computed:
            column = self._column(length) if sequence.state_column is None else sequence.state_column
            table, pool = sequence.tables[self.index], self.pool
            block = table[column] if column < len(table) else NULL_BLOCK
            if pool.owners[block] is not self or pool.pages[block][0] != sequence.prints[length - 1]:
                raise self._stale(sequence, column, f"the state after {length} tokens", promise)

    def advance(self, sequence: Sequence, end: int, drafts: int, accepted: int) -> int:
        """Each draft's state goes to a block of its own. Returns the column of the last accepted one."""
        size, start, known, column = self.block_size, sequence.computed, end - drafts, self._column(end)
        if self._mode == "all":
            for length in range(start - start % size + size, end, size):
                self._save(sequence, length // size - 1, length)
        elif self._mode == "align" and known - start > 1 and (saved := self._checkpoint(start, end)):
            self._save_for_reuse(sequence, *saved)
        for draft in range(drafts + 1):
            self._save(sequence, column + draft, known + draft)
        boundary = (known + accepted) // size * size
        if self._mode == "align" and boundary >= known:
            self._save_for_reuse(sequence, boundary // size - 1, boundary)
            if boundary // size - 1 == column:
                return column
        return column + accepted

    def export(self, sequence: Sequence, end: int, offset: int, block: int) -> None:
        """Save the state after `offset` tokens of a prefill in a block that is in no table."""
        if not (0 < offset <= end - sequence.computed and NULL_BLOCK < block < len(self.pool.pages)):
            detail = f"request {sequence.name} saves token {offset} of its chunk in block {block}"
            raise Broken("writes", "a step saves a state that it does not compute, or in no block", detail)
        self._claimed(sequence, block)[0] = sequence.prints[sequence.computed + offset - 1]

    def load(self, sequence: Sequence, start: int, end: int, valid: int) -> list[int]:
        column = self._column(end)
        self._page_to_write(sequence, column)[0] = sequence.prints[end - 1] if valid == end else JUNK
        return [sequence.tables[self.index][column]]
