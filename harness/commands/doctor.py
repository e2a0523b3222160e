"""Lists everything in a target that the harness relies on and cannot find."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from vllm_harness.errors import HarnessError
from vllm_harness.files.cache import cache_folder
from vllm_harness.inside.touchpoints.checking import missing_touchpoints
from vllm_harness.inside.touchpoints.table import touchpoints
from vllm_harness.records.events import Listener, PhaseStarted
from vllm_harness.records.report import Report
from vllm_harness.records.touchpoints import Touchpoint
from vllm_harness.runner.session import Session
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.targets.overlay import package_files

_MOST_PLACES = 3  # a name that more files define says nothing of where this one went


def run_doctor(session: Session, listener: Listener) -> Report:
    """Read the target's source for each touchpoint, and then see that a worker starts on it."""
    package = session.target.package
    missing = missing_touchpoints(package, cache_folder("names"))
    sources = _sources(package) if missing else {}
    listed = [
        {"name": item.name, "use": item.use, "why": item.why, "suites": item.suites} for item in missing
    ]
    report = Report(
        "doctor", session.target.to_json(), extra={"checked": len(touchpoints()), "missing": listed}
    )
    report.problems += [" ".join(_sentences(item, sources)) for item in missing]
    listener(PhaseStarted("doctor", "starting a worker"))
    try:
        outcome = session.run(EngineCase(upto="config"))
    except HarnessError as error:
        report.problems.append(str(error))
    else:
        if outcome.verdict != "accepted" and not missing:
            report.problems.append(
                f"the plainest `vllm serve` command is {outcome.verdict}: {outcome.message}"
            )
    return report


def _sources(package: Path) -> dict[str, bytes]:
    files = package_files(package).items()
    return {name: path.read_bytes() for name, path in files if name.endswith(".py") and path.is_file()}


def _sentences(item: Touchpoint, sources: dict[str, bytes]) -> Iterator[str]:
    yield f"{item.name} is missing, and the harness {item.use} it. {item.why}."
    yield f"It affects: {', '.join(item.suites) or 'only speed'}."
    name, home = item.path.rpartition(".")[2], item.module.replace(".", "/") + ".py"
    definitions = [f"{keyword} {name}{after}".encode() for keyword in ("def", "class") for after in "(:"]
    places = [
        file for file, text in sources.items() if file != home and any(map(text.__contains__, definitions))
    ]
    if 0 < len(places) <= _MOST_PLACES:
        yield f"That name is defined in {', '.join(places)}."
