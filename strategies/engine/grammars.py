"""The grammars of structured output. Each allows only a few texts, so judging needs no parser."""

from __future__ import annotations

from typing import NamedTuple

from vllm_harness.strategies.plain import Json


class Grammar(NamedTuple):
    source: Json  # for the parameter of StructuredOutputsParams that has the grammar's name
    texts: tuple[str, ...]  # those of JSON without whitespace


_CHOICES = ("yes", "yet", "no")
_SCHEMA: Json = {
    "type": "object",
    "properties": {"a": {"enum": ["x", "yz"]}},
    "required": ["a"],
    "additionalProperties": False,
}
GRAMMARS = {
    "choice": Grammar(list(_CHOICES), _CHOICES),
    "regex": Grammar("[ab]-(x|yz)", ("a-x", "a-yz", "b-x", "b-yz")),
    "json": Grammar(_SCHEMA, ('{"a":"x"}', '{"a":"yz"}')),
}
