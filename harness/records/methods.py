"""A target's speculative methods, as a worker finds them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Method:
    """Before methods had config classes, only `name` and `has_speculator` can be told."""

    name: str
    has_speculator: bool = False  # one of its own: the model runner or its config class names one for it
    speculator: str = ""  # the class that its config class names
    plugged: bool = False  # it comes from a plugin
    lineage: tuple[str, ...] = ()  # the built-in methods whose config classes it inherits, nearest first
    needs_draft: bool | None = None
    broken: str = ""  # why its config class cannot be loaded
    host: str = ""  # the one architecture that it drafts for
    target_keys: tuple[str, ...] = ()  # that it reads from the target's config.json, such as "drafter.rank"
    supplied: Any = field(default_factory=dict)  # its config class's `fuzz_setup`, not yet checked


@dataclass(frozen=True)
class Survey:
    methods: tuple[Method, ...]
    modes: dict[str, bool]  # each `rejection_sample_method`, and whether we know how to call its kernels
    can_run: bool  # the `run` stage works on it
    has_two_runners: bool
