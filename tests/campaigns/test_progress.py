"""Progress, with and without a terminal."""

import io

from rich.console import Console

from vllm_harness.records.events import CaseFinished, PhaseStarted, StatusChanged
from vllm_harness.reports import progress
from vllm_harness.reports import progress as progress_module

from ..spine.toy.fixtures import wait_for

SEARCHING = PhaseStarted("config", "searching with seed 1")
EVENTS = [
    SEARCHING,
    *[CaseFinished("config", "accepted")] * 3,
    StatusChanged("config", "5 of 10 guards fired"),
    PhaseStarted("kernels", "searching with seed 1"),
    CaseFinished("kernels", "crashed"),
    SEARCHING,
    CaseFinished("config", "refused"),
]
TALLY = "75% accepted, 25% refused, 5 of 10 guards fired, 0 new findings"


def shown(*, terminal):
    stream = io.StringIO()
    with progress.Progress(Console(file=stream, force_terminal=terminal, width=200, _environ={})) as listener:
        for event in EVENTS:
            listener(event)
    return stream.getvalue()


def test_plain_lines_keep_a_tally_for_each_suite(monkeypatch):
    monkeypatch.setattr(progress, "_PLAIN_INTERVAL_SECONDS", -1)
    text = shown(terminal=False)
    assert "\x1b" not in text
    assert text.splitlines()[-1].startswith("config: searching with seed 1: 4 cases, ")
    assert text.endswith(f"a second, {TALLY}\n")


def test_a_terminal_gets_a_live_line():
    assert TALLY in shown(terminal=True)


def test_a_long_silence_is_broken(monkeypatch, capsys):
    monkeypatch.setattr(progress_module, "_PLAIN_INTERVAL_SECONDS", 0.02)
    with progress_module.Progress():
        wait_for(lambda: "still working" in capsys.readouterr().err)
