"""Options that only one side has. Any case with one would differ, so each is listed and then left out."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from vllm_harness.runner.comparing.differences import Difference
from vllm_harness.runner.comparing.pair import Comparison, Pair
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.corpus import in_context
from vllm_harness.strategies.engine.factors import Change, changed
from vllm_harness.strategies.engine.option_space import Option, OptionSpace
from vllm_harness.targets.target import Target

# How argparse, pydantic and dataclasses refuse a name that they do not know.
_UNKNOWN_NAME = ("unrecognized argument", "unexpected keyword", "extra inputs", "ambiguous option")


def lone_options(
    pair: Pair, spaces: tuple[OptionSpace, OptionSpace], plain: EngineCase
) -> Iterator[tuple[str, Comparison]]:
    """Each one's name, and a comparison that shows it."""
    for side, own, other in (("base", *spaces), ("head", spaces[1], spaces[0])):
        elsewhere = {option.name for option in other.options}
        for option in (option for option in own.options if option.name not in elsewhere):
            setting = Change.setting(option, (*option.values, *option.oddities)[0])
            comparison = pair.compare(changed(in_context(plain, option), setting))
            lacking = (pair.head, comparison.head) if side == "base" else (pair.base, comparison.base)
            if _lacks(lacking[0].target, option, lacking[1].outcome.message):
                name = option.name if option.is_variable else f"--{option.name}"
                difference = Difference("option", (side, name))
                yield option.name, dataclasses.replace(comparison, differences=[difference])


def _lacks(target: Target, option: Option, message: str) -> bool:
    """A survey also leaves out options that a target has, if it cannot make up values for them."""
    if option.is_variable:
        return f'"{option.name}"' not in (target.package / "envs.py").read_text(errors="replace")
    return any(words in message.lower() for words in _UNKNOWN_NAME)
