"""The options that commands share, and the start and end that they have in common."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import click

from vllm_harness.cli.stale_reports import WRITTEN
from vllm_harness.errors import HarnessError
from vllm_harness.files.known import NOTHING_KNOWN, KnownList, built_in_list, known_lists, read_known
from vllm_harness.files.writing import require_writable, write_atomically
from vllm_harness.records.finding import SEVERITIES, Severity
from vllm_harness.records.report import Interrupted, Report
from vllm_harness.records.suite_names import ALL_SUITES
from vllm_harness.reports.formats import RENDERERS
from vllm_harness.reports.progress import Progress
from vllm_harness.reports.terminal import Line, print_lines, report_lines
from vllm_harness.runner.session import Session
from vllm_harness.suites.base import SuiteOptions, absolute_modules
from vllm_harness.suites.registry import check_suite_name
from vllm_harness.targets.resolve import resolve_target
from vllm_harness.workers.warm import keeping_warm

_OPTIONS = {
    "vllm": click.option(
        "--vllm",
        metavar="TARGET",
        help="A release number, a Python environment, a source tree or PATH@GITREF. "
        "Default: this environment's vLLM, else the pinned release.",
    ),
    "base": click.option(
        "--base",
        metavar="TARGET",
        help="Lends a source tree its compiled parts and dependencies. Default: the vLLM nearest to it.",
    ),
    "jobs": click.option(
        "--jobs", type=click.IntRange(1), help="Cases at a time. Default: what cores and memory allow."
    ),
    "device": click.option(
        "--device", type=click.Choice(["cpu", "cuda"]), default="cpu", help="Where kernels and models run."
    ),
    "known": click.option(
        "--known", metavar="FILE|none", multiple=True, help="Add a list of known findings, or use none."
    ),
    "plugin": click.option(
        "--plugin", metavar="MODULE", multiple=True, help="A module or .py file to load into vLLM."
    ),
    "model": click.option(
        "--model",
        metavar="MODEL",
        multiple=True,
        help="Search with this model: a folder, a profile or a Hub id.",
    ),
    "method": click.option("--method", metavar="NAME", help="The speculative method to test. Default: all."),
    "kernel": click.option(
        "--kernel", metavar="MODULE:ATTR", help="Your own attention kernel, or the name of one of vLLM's."
    ),
    "oracles": click.option(
        "--oracles", metavar="MODULE", multiple=True, help="A module or .py file with your own ORACLES."
    ),
    "fail_on": click.option(
        "--fail-on",
        type=click.Choice(SEVERITIES),
        help="The mildest severity of a finding that fails the run. Default: all do.",
    ),
    "verbose": click.option(
        "--verbose", is_flag=True, help="Show all that the report has, such as each known finding."
    ),
    "trust": click.option("--trust", is_flag=True, help="Let cases from files load the code that they name."),
}
_REPORT_HELP = {"annotations": "Write GitHub Actions' annotations here, for a step to print."}
_KEEP_WARM = click.option(
    "--keep-warm",
    metavar="TIME",
    envvar="VLLM_HARNESS_KEEP_WARM",
    help="Leave workers to the next command, until they have been idle this long, such as 15m.",
)
coverage_option = click.option(
    "--require-coverage",
    metavar="PERCENT",
    callback=lambda _context, _option, text: None if text is None else _parse_percent(text),
    help="Fail unless at least this share of the changed statements ran.",
)
acknowledged_option = click.option(
    "--acknowledged",
    multiple=True,
    type=click.Path(path_type=Path),
    help="A file of the changes that were meant.",
)
SEARCH_OPTIONS = tuple(_OPTIONS)  # a command that runs whole suites takes them all


@dataclass(frozen=True)
class Shared:
    vllm: str | None = None
    base: str | None = None
    jobs: int | None = None
    device: Literal["cpu", "cuda"] = "cpu"
    known: Sequence[str] = ()
    plugin: Sequence[str] = ()
    model: Sequence[str] = ()
    method: str | None = None
    kernel: str | None = None
    oracles: Sequence[str] = ()
    trust: bool = False
    verbose: bool = True  # of a command that has no such option
    fail_on: Severity | None = None
    outputs: dict[str, Path] = field(default_factory=dict)
    values: bool = False

    def suite_options(self) -> SuiteOptions:
        plugins, oracles = absolute_modules(self.plugin), absolute_modules(self.oracles)
        return SuiteOptions(
            self.device, plugins, tuple(self.model), self.method, self.kernel, oracles, values=self.values
        )

    def require_suites(self, suites: Sequence[str]) -> None:
        """An option that no suite of the run reads would look as if it had been tested."""
        for option, value, owner in (
            ("--method", self.method, "speculative"),
            ("--kernel", self.kernel, "kernels"),
            ("--values", self.values, "config"),
        ):
            if value and owner not in suites:
                raise HarnessError(f"{option} belongs to the {owner} suite, which this run leaves out")

    @contextlib.contextmanager
    def session(self, ray: str | None = None) -> Iterator[tuple[Session, Progress]]:
        with Progress() as progress:
            target = resolve_target(self.vllm, self.base, progress.say)
            with Session(target, self.suite_options(), self.jobs, ray) as session:
                yield session, progress

    def known_list(self) -> KnownList:
        known = NOTHING_KNOWN
        for path in known_lists(self.known):
            known += (own := read_known(path))
            if path != built_in_list():
                self.require_trust(path, (part for entry in own.finding for part in entry.case.loads_code()))
        return known

    def untrusted(self, code: Iterable[str]) -> list[str]:
        """What the user has asked to load on this command line is trusted already."""
        return (
            []
            if self.trust
            else sorted(set(code) - {*self.plugin, *self.suite_options().plugins, self.kernel})
        )

    def require_trust(self, path: Path, code: Iterable[str]) -> None:
        if parts := self.untrusted(code):
            raise HarnessError(
                f"{path} would load code ({', '.join(parts)}); pass --trust if you trust the file"
            )

    def finish(self, report: Report, lines: Iterable[Line] | None = None) -> int:
        """Write each file that was asked for, show the report, and give the exit status."""
        report.fail_on = self.fail_on or report.fail_on
        failures = []
        for name, path in self.outputs.items():
            try:
                write_atomically(path, RENDERERS[name](report))
                WRITTEN.add(path)
            except HarnessError as error:
                failures.append(str(error))
        print_lines(report_lines(report, verbose=self.verbose) if lines is None else lines)
        if failures:
            raise HarnessError("; ".join(failures))
        return report.exit_status


def shared_options(*names: str, reports: bool = True) -> Callable[[Callable[..., int]], Callable[..., int]]:
    """Add the named options and the report files to a command, which gets them as its first argument."""

    def decorate(function: Callable[..., int]) -> Callable[..., int]:
        @functools.wraps(function)
        def command(**arguments: Any) -> int:
            paths = {name: arguments.pop(name, None) for name in RENDERERS}
            idle = arguments.pop("keep_warm", None)
            shared = Shared(**{name: arguments.pop(name) for name in names})
            outputs = {name: path for name, path in paths.items() if path}
            for path in outputs.values():
                require_writable(path)
            shared = dataclasses.replace(shared, outputs=outputs)
            try:
                with keeping_warm(parse_duration(idle) if idle else 0):
                    return function(shared, **arguments)
            except KeyboardInterrupt as stop:
                # Even with nothing to tell, or an earlier run's files would pass for this one's.
                name = click.get_current_context().info_name or ""
                empty = Report(name, {"description": shared.vllm or "not yet known"}, interrupted=True)
                shared.finish(stop.report if isinstance(stop, Interrupted) else empty)
                raise

        file = click.Path(dir_okay=False, writable=True, path_type=Path)
        for name in reversed(RENDERERS if reports else {}):
            click.option(f"--{name}", type=file, help=_REPORT_HELP.get(name, f"Write a {name} report here."))(
                command
            )
        if "jobs" in names:
            _KEEP_WARM(command)
        for name in reversed(names):
            _OPTIONS[name](command)
        return command

    return decorate


def parse_suites(only: str | None, choices: Sequence[str] = ALL_SUITES) -> list[str]:
    words = [word.strip().lower() for word in ("all" if only is None else only).split(",")]
    names = {check_suite_name(word, (*choices, "all")) for word in words if word}
    if not names:
        raise HarnessError(f"{only!r} names no suite; expected some of: {', '.join(choices)}")
    return [name for name in choices if names & {name, "all"}]


def _parse_percent(text: str) -> float:
    if not re.fullmatch(r"\d*\.?\d+%?", text.strip()) or (percent := float(text.strip().rstrip("%"))) > 100:
        raise HarnessError(f"--require-coverage takes a percentage from 0 to 100, not {text!r}")
    return percent


def parse_duration(text: str) -> float:
    """Seconds, from the likes of "90", "90s", "5m" and "1h30m"."""
    match = re.fullmatch(r"(?:(\d*\.?\d+)h)?(?:(\d*\.?\d+)m(?:in)?)?(?:(\d*\.?\d+)s?)?", text.strip().lower())
    amounts = match.groups("0") if match else ("0", "0", "0")
    seconds = sum(float(amount) * unit for amount, unit in zip(amounts, (3600, 60, 1), strict=True))
    if not seconds:
        raise HarnessError(f"{text!r} is not a length of time; write it like 90s, 5m or 1h30m")
    return seconds
