"""Undoes real fixes, each in a run of its own, with no history and no golden.

    python benchmarks/gate/undone_fixes.py OLD NEW FOLDER

OLD and NEW are the unpacked source distributions of 0.35.0 and 0.36.0. A fix is undone by giving one file of
NEW the text that it has in OLD. The tests stay as they are, so nothing points at the fix's own.

A release has no commit messages, so the fixes are drawn by this rule. The Python files of `vllm/` that differ
in at most 30 lines are shuffled. A model read their differences in that order, before any was run, and took
the first 30 that are one bug fix as a whole and can be undone alone, whatever hardware they are for. It
skipped a fix that it had taken in another file. It began at place 294, since the earlier ones were studied
while the gate was built. `--list` prints the differences, to draw again further on.
"""

import argparse
import difflib
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SEED = 2436
# Model-labelled; places in the order.
FIXES = "298,302,307,346,351,352,355,359,378,396,397,398,424,430,445,447,461,470,480,492,494,515,516,539,542"
FIXES += ",565,579,583,599,602"
SUITES = "tests,config,kernels,speculative,scheduler,models"


def difference(options, file):
    texts = ((root / file).read_text().splitlines() for root in (options.old, options.new))
    return [line for line in list(difflib.unified_diff(*texts, n=0, lineterm=""))[2:] if line[0] in "+-"]


def candidates(options):
    files = [path.relative_to(options.new) for path in sorted(options.new.glob("vllm/**/*.py"))]
    files = [file for file in files if (options.old / file).exists()]
    files = [file for file in files if (options.old / file).read_bytes() != (options.new / file).read_bytes()]
    files = [file for file in files if len(difference(options, file)) <= 30]
    random.Random(options.seed).shuffle(files)
    return files


def judge(options, number, file):
    """The run is ended at the first finding or change that it confirms."""
    if (result := options.folder / f"{number}.json").exists():
        return json.loads(result.read_text())
    shutil.rmtree(tree := options.folder / f"tree-{number}", ignore_errors=True)
    shutil.copytree(options.new, tree, copy_function=os.link)
    (tree / file).unlink()
    shutil.copy(options.old / file, tree / file)
    words = [
        "check",
        "--vllm",
        tree,
        "--since",
        options.new,
        "--only",
        options.only,
        "--jobs",
        str(options.jobs),
    ]
    began, found = time.monotonic(), ""
    command = [sys.executable, "-P", "-m", "vllm_harness.cli", *words]
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run,
        result.with_suffix(".log").open("w", buffering=1) as log,
    ):
        (timer := threading.Timer(options.seconds, run.send_signal, [signal.SIGTERM])).start()
        for line in run.stdout:
            log.write(f"{time.monotonic() - began:4.0f} {line}")
            if line.startswith("  found ") and not found:
                found = line.strip()
                run.terminate()
        timer.cancel()
    shutil.rmtree(tree)
    row = {
        "file": str(file),
        "found": found,
        "last": line.strip(),
        "seconds": round(time.monotonic() - began),
    }
    result.write_text(json.dumps(row))
    print(number, row, flush=True)
    return row


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("old", "new", "folder"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--seed", type=int, default=SEED)
    parser.add_argument("--fixes", type=lambda text: list(map(int, text.split(","))), default=FIXES)
    parser.add_argument("--list", action="store_true")
    parser.add_argument("--only", default=SUITES)
    parser.add_argument("--seconds", type=float, default=300, help="after which a run counts as a miss")
    parser.add_argument("--jobs", type=int, default=1, help="of each run")
    parser.add_argument("--together", type=int, default=2, help="runs at a time")
    options = parser.parse_args()
    files = candidates(options)
    if options.list:
        for number, file in enumerate(files):
            print(f"## {number} {file}", *difference(options, file), sep="\n")
        return
    options.folder.mkdir(exist_ok=True)
    with ThreadPoolExecutor(options.together) as pool:
        rows = list(pool.map(lambda number: judge(options, number, files[number]), options.fixes))
    print(f"{sum(bool(row['found']) for row in rows)} of {len(rows)} are caught, or shown as a change")


if __name__ == "__main__":
    main()
