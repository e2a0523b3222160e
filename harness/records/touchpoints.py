"""A name in vLLM on which the harness relies."""

from __future__ import annotations

from dataclasses import dataclass

USES = ("patches", "overrides", "imports", "reads")
SPEED = "speed"  # the part that no case needs: without it, cases only take longer
_ENGINES = ("golden", "config", "speculative", "models")
_SUITES = {
    "config": (*_ENGINES, "scheduler"),
    **dict.fromkeys(("build", "serve", "run", "ranks", "replicas"), _ENGINES),
    "lora": ("golden", "config", "models"),
    **dict.fromkeys(("platforms", "eplb"), ("golden", "config")),
    "options": ("config",),
    "architectures": ("models",),
    "scheduler": ("golden", "scheduler"),
    "methods": ("speculative",),
    **dict.fromkeys(("drafts", "sampler"), ("golden", "speculative")),
    "kernel": ("golden", "kernels"),
    SPEED: (),
}


@dataclass(frozen=True)
class Touchpoint:
    module: str
    path: str  # within the module, such as "Scheduler.schedule", or "rejection_sample(seed)" for a parameter
    use: str  # one of USES
    why: str
    parts: tuple[str, ...]  # that cannot do without it. That of one kernel is such as "kernel:decode"
    since: str = ""  # the first release that has it
    until: str = ""  # the first that no longer does

    @property
    def name(self) -> str:
        return f"{self.module}:{self.path}"

    @property
    def suites(self) -> list[str]:
        return sorted({suite for part in self.parts for suite in _SUITES[part.partition(":")[0]]})
