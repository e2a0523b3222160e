"""Runs each script of defects/ under `exec`. It must fail on the pinned release, and pass with its fix.

python scripts/prove_defects.py [SCRIPT...]
"""

import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from vllm_harness.commands.golden.proving import reverted_target
from vllm_harness.suites.golden.format import Edit, Revert
from vllm_harness.targets.resolve import resolve_target
from vllm_harness.targets.target import PINNED_RELEASE

FOLDER = Path(__file__).parents[1] / "defects"


def run(target, defect):
    hardware = ["--gpu", defect.get("gpu", "H100"), "--gpus", str(defect.get("gpus", 1))]
    words = ["exec", *target.arguments(), *hardware, "--", "python", str(FOLDER / defect["script"])]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-P", "-m", "vllm_harness.cli", *words]
        return subprocess.run(
            command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, timeout=600
        )


def is_proved(target, defect):
    edits = Revert(defect["fix"], "", tuple(Edit(**edit) for edit in defect["edit"]))
    before = run(target, defect)
    if before.returncode != 1 or not (error := re.search(f".*{defect['error']}.*", before.stdout)):
        print(f"{before.stdout[-6000:]}\nNOT PROVED: {defect['script']} does not fail as stated", flush=True)
        return False
    if (after := run(reverted_target(target, edits), defect)).returncode:
        print(f"{after.stdout[-6000:]}\nNOT PROVED: {defect['script']} fails with its fix", flush=True)
        return False
    print(f"{defect['script']} passes with its fix, and fails without: {error[0][-160:]}", flush=True)
    return True


if __name__ == "__main__":
    defects = {
        item["script"]: item for item in tomllib.loads((FOLDER / "leading.toml").read_text())["defect"]
    }
    names = [Path(name).name for name in sys.argv[1:]] or list(defects)
    if unknown := set(names) - set(defects):
        sys.exit(f"defects/leading.toml has no script {', '.join(sorted(unknown))}")
    pinned = resolve_target(PINNED_RELEASE, None, print)
    sys.exit(sum(not is_proved(pinned, defects[name]) for name in names) > 0)
