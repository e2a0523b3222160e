"""Keeps imported modules out of garbage collection.

vLLM's tests collect garbage after each test. With torch and vLLM imported, that takes over half a second,
which is longer than most tests.
"""

from __future__ import annotations

import functools
import gc


def freeze_imports() -> None:
    """Spare all that exists now from later collections."""
    _freezer().freeze_ours()


class _Freezer:
    """vLLM's clean-up thaws everything. That is let through only if vLLM has itself frozen something."""

    def __init__(self) -> None:
        self.freeze_ours, self._unfreeze, self._is_owed = gc.freeze, gc.unfreeze, False
        gc.freeze, gc.unfreeze = self._freeze_theirs, self._unfreeze_theirs

    def _freeze_theirs(self) -> None:
        self._is_owed = True
        self.freeze_ours()

    def _unfreeze_theirs(self) -> None:
        if self._is_owed:
            self._is_owed = False
            self._unfreeze()


_freezer = functools.cache(_Freezer)
