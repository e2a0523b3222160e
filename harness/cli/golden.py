"""`vllm-harness golden`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

import click

from vllm_harness.cli.shared import Shared, parse_duration, shared_options
from vllm_harness.cli.user_goldens import all_goldens, goldens_option, is_built_in
from vllm_harness.commands.golden.adding import (
    Right,
    check_for,
    name_for,
    proof_for,
    summary_for,
    write_golden,
)
from vllm_harness.commands.golden.exporting import export_golden
from vllm_harness.commands.golden.pinning import pin_fix, proved_test
from vllm_harness.commands.golden.proof_report import history_table, proof_lines, proof_report, step_text
from vllm_harness.commands.golden.proving import ProofStep, release_steps, revert_steps
from vllm_harness.errors import HarnessError
from vllm_harness.files.saved import read_releases, read_saved
from vllm_harness.files.writing import require_writable, write_atomically
from vllm_harness.records.change import Change
from vllm_harness.reports.progress import Progress
from vllm_harness.reports.terminal import print_lines
from vllm_harness.reports.text import clipped, plural, printable
from vllm_harness.runner.comparing.pair import Pair
from vllm_harness.runner.session import Session
from vllm_harness.source.edits import Edits
from vllm_harness.strategies.plain import suggestion
from vllm_harness.suites.golden.format import (
    USER_FOLDER,
    Golden,
    Proof,
    built_in_folder,
    read_golden,
    user_folders,
)
from vllm_harness.targets.resolve import resolve_pair, resolve_target
from vllm_harness.targets.target import PINNED_RELEASE, Target

_OUTPUT = click.Path(dir_okay=False, path_type=Path)


@click.group("golden")
def command() -> None:
    """List, add, pin, prove and export goldens."""


@command.command("list")
@goldens_option
def list_goldens(goldens: tuple[Path, ...]) -> int:
    """Each golden, with the proof that it states."""
    for golden in all_goldens(goldens):
        proof = golden.proof
        parts = [plural(len(golden.check), "check")]
        parts += [f"bad {', '.join(proof.bad)}, good {proof.good}"] if proof.bad else []
        parts += [plural(len(proof.revert), "revert")] if proof.revert else []
        parts += [] if proof.bad or proof.revert else ["unproved"]
        parts += [] if is_built_in(golden) else [str(golden.path)]
        print_lines(
            [(f"{golden.name}  ({'; '.join(parts)})", "bold"), (f"    {clipped(golden.summary, 400)}", "")]
        )
    return 0


@command.command("add")
@click.argument("file", type=click.Path(path_type=Path))
@click.option("--id", "ids", multiple=True, help="Only this finding or change of the file.")
@click.option("--name", help="Make one golden of this name. Default: one for each, named by its id.")
@click.option(
    "--expect",
    type=click.Choice(["base", "head"]),
    default="head",
    show_default=True,
    help="The side of a change that is right.",
)
@goldens_option
def add(file: Path, ids: tuple[str, ...], name: str | None, expect: Right, goldens: tuple[Path, ...]) -> int:
    """Write a golden for what the JSON report of check, fuzz, diff or try holds."""
    saved, releases = read_saved(file, ids), read_releases(file)
    folder = _own_folder(goldens)
    groups = {name: saved} if name else {name_for(item): [item] for item in saved}
    # All is checked before anything is written.
    checks = {
        _valid_name(stem): [check_for(item, expect) for item in group] for stem, group in groups.items()
    }
    for stem, (first, *_) in groups.items():
        proof = proof_for(first, expect, releases) if isinstance(first, Change) and releases else Proof()
        write_golden(path := folder / f"{stem}.toml", summary_for(first, expect), checks[stem], proof)
        trust = "; it loads code, so it needs --trust" if read_golden(path).loads_code() else ""
        print_lines([(f"Wrote {path}{trust}", "")])
    return 0


@command.command("pin")
@click.argument("old", metavar="BASE")
@click.argument("new", metavar="HEAD")
@click.option(
    "--name", required=True, help="Of the golden. In a large change, its words say which effect is meant."
)
@click.option("--pytest", "test_file", type=_OUTPUT, help="Also write a test for the pull request here.")
@click.option(
    "--budget", default="3m", show_default=True, help="The longest to look for what the fix changes."
)
@goldens_option
@shared_options("base", "jobs", reports=False)
def pin(
    shared: Shared,
    old: str,
    new: str,
    name: str,
    test_file: Path | None,
    budget: str,
    goldens: tuple[Path, ...],
) -> int:
    """Turn the fix from BASE to HEAD into a golden, proved to fail on BASE and to hold on HEAD."""
    seconds, path = parse_duration(budget), _own_folder(goldens) / f"{_valid_name(name)}.toml"
    for taken in (item for item in (path, test_file) if item and item.exists()):
        raise HarnessError(f"{taken} exists already; choose another name, or delete it")
    if test_file:
        require_writable(test_file)
    with Progress() as progress:
        head, base = resolve_pair(new, old, shared.base, progress.say)
        with Pair(Edits(base, head), shared.suite_options(), shared.jobs) as pair:
            pinned = pin_fix(pair, name, seconds, progress)
        write_golden(path, summary_for(pinned.changes[0], "head"), pinned.checks, pinned.proof)
        written = [path]
        if test_file:
            write_atomically(test_file, proved_test(read_golden(path), pinned, base, head, progress.say))
            written.append(test_file)
    print_lines(
        (clipped(f"{change.summary} [{change.case.describe()}]", 300), "") for change in pinned.changes
    )
    print_lines((f"Wrote {item}: it fails on the base, and passes on the head", "bold") for item in written)
    return 0


@command.command("prove")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@click.option("--by", type=click.Choice(["releases", "reverts"]), help="Only this half of each proof.")
@click.option("--table", type=_OUTPUT, help="Write the results here as a Markdown table.")
@goldens_option
@shared_options("jobs", "plugin", "trust")
def prove(
    shared: Shared, names: tuple[str, ...], by: str | None, table: Path | None, goldens: tuple[Path, ...]
) -> int:
    """Show that each golden fails on its bad releases and under its reverts, and holds on its good one."""
    chosen = _chosen(names, goldens)
    if table:
        require_writable(table)
    for golden in (golden for golden in chosen if not is_built_in(golden)):
        reverts = ["a revert's edits"] if golden.proof.revert and by != "releases" else []
        releases = [*golden.proof.bad, golden.proof.good] if by != "reverts" else []
        programs = [f"the target {spec}" for spec in releases if not re.fullmatch(r"[\d.]*", spec)]
        shared.require_trust(golden.path, [*golden.loads_code(), *reverts, *programs])
    steps: list[ProofStep] = []
    with Progress() as progress:

        def open_session(target: Target) -> Session:
            return Session(target, shared.suite_options(), shared.jobs)

        def note(step: ProofStep) -> None:
            steps.append(step)
            progress.say(f"{step.golden}: {clipped(step_text(step), 150)}")

        if by != "releases" and any(golden.proof.revert for golden in chosen):
            with open_session(resolve_target(PINNED_RELEASE, say=progress.say)) as pinned:
                for step in revert_steps(chosen, pinned, open_session):
                    note(step)
        if by != "reverts":
            for step in release_steps(
                chosen, lambda spec: resolve_target(spec, say=progress.say), open_session
            ):
                note(step)
    if table:
        write_atomically(table, history_table(chosen, steps))
    report = proof_report(chosen, steps)
    return shared.finish(
        report, [*proof_lines(chosen, steps), *([] if steps else [(report.problems[0], "yellow")])]
    )


@command.command("export")
@click.argument("name")
@click.option("--out", type=_OUTPUT, help="Default: standard output.")
@goldens_option
def export(name: str, out: Path | None, goldens: tuple[Path, ...]) -> int:
    """Write a golden as a pytest file that needs only vLLM."""
    exported = export_golden(_chosen([name], goldens)[0])
    if out:
        write_atomically(out, exported.text)
    else:
        click.echo(exported.text, nl=False)
    for part in exported.left_out:
        click.echo(f"Not exported: {printable(part)}", err=True)
    return 0


def _own_folder(folders: Sequence[Path]) -> Path:
    return (user_folders(folders, Path.cwd()) or [Path(USER_FOLDER)])[0]


def _chosen(names: Sequence[str], folders: Sequence[Path]) -> list[Golden]:
    """By name or by file; all of them if there are no names."""
    by_name = {golden.name: golden for golden in all_goldens(folders)}
    for name in (name for name in names if name not in by_name and not name.endswith(".toml")):
        raise HarnessError(f"there is no golden named {name!r}; {suggestion(name, by_name)}")
    return [by_name.get(name) or read_golden(Path(name)) for name in dict.fromkeys(names or by_name)]


def _valid_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise HarnessError(f"{name!r} cannot name a golden; use letters, digits and hyphens")
    if (built_in_folder() / f"{name}.toml").exists():
        raise HarnessError(f"the name {name!r} is taken by a built-in file; choose another --name")
    return name
