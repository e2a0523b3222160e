"""A request, as a worker knows it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

Tables = list[list[int]]  # block ids, for each group of layers


class Sequence:
    """`prints[n]` is a fingerprint of all that token n's key and value depend on: the adapter, the salt, and
    each token and image up to it. It also stands for a Mamba layer's state after that token."""

    def __init__(self, name: str, tokens: Iterable[int], images: Iterable[Any], lora: Any, salt: int) -> None:
        self.name = name
        self.adapter: int = lora.lora_int_id if lora else 0
        self.images = [(item.mm_position.offset, item.mm_position.length, item.identifier) for item in images]
        self.has_pixels = [item.data is not None for item in images]
        self._pictures = {
            at: picture for first, size, picture in self.images for at in range(first, first + size)
        }
        self._seed = hash((self.adapter, salt))
        self.tokens: list[int] = []
        self.prints: list[int] = []
        self.extend(tokens)
        self.prompt_length = len(self.tokens)
        self.tables: Tables = []
        self.blocks: set[int] = set()
        self.computed = 0
        self.state_column: int | None = None  # where in a Mamba table its state is, once it has run
        self.drafts: list[int] = []
        self.rejections: list[tuple[int, int]] = []  # a step, and how many drafts it rejected

    def extend(self, tokens: Iterable[int]) -> None:
        last, pictures = self.prints[-1] if self.prints else self._seed, self._pictures
        for token in tokens:
            last = hash((last, token, pictures.get(len(self.tokens), 0)))
            self.tokens.append(token)
            self.prints.append(last)

    def cut(self, length: int) -> None:
        del self.tokens[length:], self.prints[length:]

    def install(self, block_ids: Iterable[list[int]], computed: int) -> None:
        self.tables = [list(ids) for ids in block_ids]
        self.blocks = {block for table in self.tables for block in table}
        self.computed, self.state_column, self.drafts, self.rejections = computed, None, [], []

    def append(self, block_ids: Iterable[list[int]]) -> None:
        for table, ids in zip(self.tables, block_ids, strict=True):
            table += ids
            self.blocks.update(ids)
