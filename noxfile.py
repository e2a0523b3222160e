"""Development tasks. Arguments after `--` go to the tool that a session runs."""

import re
import shutil
from pathlib import Path

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")


def install(session, *groups):
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, *groups))


@nox.session
def lint(session):
    """ruff on all code; strict mypy and the direction of imports on the source."""
    # The four folders are found under their one import name only through a strict editable install.
    strict = ["--config-settings", "editable_mode=strict", "--reinstall-package", "vllm-harness"]
    session.install("-e", ".", *strict, *nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy", "-p", "vllm_harness")
    session.run("lint-imports", "--no-cache")


@nox.session
def tests(session):
    """The harness's own tests."""
    install(session, "test")
    session.run("pytest", *(session.posargs or ["-n", "2", "--dist", "loadfile"]))


@nox.session(default=False)
def check(session):
    """The gate, on the pinned release unless `-- --vllm TARGET` says otherwise."""
    install(session)
    session.run("vllm-harness", "check", *session.posargs)


@nox.session(default=False)
def acceptance(session):
    """The built wheel, outside the checkout: the gate passes, and fails where it should."""
    folder = Path(session.create_tmp()).absolute()
    for stale in (*folder.glob("*.whl"), *folder.glob("*.json")):
        stale.unlink()
    shutil.rmtree("build/lib", ignore_errors=True)  # setuptools would pack what an earlier build left
    session.run("uv", "build", "--quiet", "--wheel", "--out-dir", str(folder), external=True)
    session.install("--reinstall-package", "vllm-harness", *map(str, folder.glob("*.whl")))
    dspark = str(Path("golden/dspark-short-draft.toml").absolute())
    session.chdir(folder)
    session.run("vllm-harness", "check", *session.posargs)
    session.run("vllm-harness", "replay", dspark, "--vllm", "0.26.0", "--json", "old.json", success_codes=[1])
    if "num_speculative_tokens >= dspark_block_size" not in Path("old.json").read_text():
        session.error("the DSpark golden failed on 0.26.0 for another reason than its own")
    if not session.posargs:
        session.run("vllm-harness", "golden", "prove", "--by", "reverts")


@nox.session(default=False)
def history(session):
    """Proves every golden on its releases and reverts, and rewrites the table in docs/benchmarks.md."""
    install(session)
    table = Path(session.create_tmp(), "history.md")
    session.run("vllm-harness", "golden", "prove", "--table", str(table), *session.posargs)
    if not session.posargs:
        page = Path("docs/benchmarks.md")
        page.write_text(
            re.sub(r"(?m)^\| Golden \|.*\n(\|.*\n)*", lambda _: table.read_text(), page.read_text())
        )


@nox.session(default=False)
def defects(session):
    """Each script of defects/ fails on the pinned release, and passes with its fix. Takes their names."""
    install(session)
    session.run("python", "scripts/prove_defects.py", *session.posargs)


@nox.session(default=False)
def undo(session):
    """What the gate makes of real fixes that are undone. Takes two source distributions and a folder."""
    install(session)
    session.run("python", "benchmarks/gate/undone_fixes.py", *session.posargs)


@nox.session(default=False)
def bench(session):
    """The speed goals."""
    install(session, "test")
    session.run("pytest", *(session.posargs or ["benchmarks", "-s"]))


@nox.session(default=False)
def rediscover(session):
    """Time to detection of real and planted bugs, by search alone. Takes names of suites or bugs."""
    install(session)
    session.run("python", "benchmarks/rediscover/run.py", *session.posargs)


@nox.session(default=False)
def shrinking(session):
    """Hypothesis's shrinker, target() and database against ours; with `-- real`, on vLLM's own bugs."""
    install(session)
    session.run("python", "benchmarks/shrinking/run.py", *session.posargs)


@nox.session(default=False)
def mutants(session):
    """How many one-token changes to vLLM's kernels `check` catches."""
    install(session)
    session.run("python", "benchmarks/mutants/run.py", *session.posargs)


@nox.session(default=False)
def scheduler_mutants(session):
    """How many one-token changes to vLLM's scheduler and cache managers `check` catches."""
    install(session)
    session.run("python", "benchmarks/mutants/run_scheduler.py", *session.posargs)


@nox.session(default=False)
def gpu(session):
    """On a real GPU. `-- --vllm TARGET` names a vLLM, `-- own` needs none; `--no-venv` stays here."""
    if session.venv_backend != "none":
        install(session, "test")

    def answers(code):
        return session.run("python", "-P", "-c", code, silent=True, log=False).split()[-1] == "True"

    if not answers("import importlib.util as u; print(all(map(u.find_spec, ['torch', 'triton'])))"):
        session.error("this needs torch and Triton; without --no-venv they are installed")
    if not answers("import torch; print(torch.cuda.is_available())"):
        session.error("torch finds no GPU; `nox -s check` runs the same cases on Triton's interpreter")
    own_kernel_alone = session.posargs == ["own"]
    if not (session.posargs or answers("import importlib.util as u; print(bool(u.find_spec('vllm')))")):
        session.error(
            "there is no vLLM here: name one with `-- --vllm TARGET`, or ask for `-- own` kernel alone"
        )
    # Without the root's conftest.py, these need nothing but torch, Triton, Hypothesis and pytest.
    pytest, on_gpu = ["python", "-P", "-m", "pytest", "--noconftest"], {"KERNEL_TEST_DEVICE": "cuda"}
    session.run(*pytest, "tests/kernels/test_own_kernel.py", env=on_gpu)
    session.run(*pytest, "benchmarks/test_kernel_timings.py", "--benchmark-autosave", env=on_gpu)
    if own_kernel_alone:
        return
    samples = str(Path(session.create_tmp(), "samples.pt"))
    execute, script = (
        ["vllm-harness", "exec", *session.posargs],
        ["--", "python", "scripts/compare_references.py"],
    )
    said = session.run(*execute, "--device", "cuda", *script, "record", samples, silent=True)
    session.log(said)
    compare = [*execute, "--gpu", re.findall(r"(?m)^sm\d+$", said)[-1], *script, "compare", samples]
    (record := Path(session.create_tmp(), "hardware.jsonl")).unlink(missing_ok=True)
    try:
        suites = ["--only", "kernels,config,speculative"]
        session.run(*compare)
        session.run("vllm-harness", "check", *suites, "--device", "cuda", *session.posargs)
    finally:  # the table is most wanted when something has failed
        session.run("vllm-harness", "fidelity", str(record), "--device", "cuda", *session.posargs)
        session.run("vllm-harness", "fidelity", str(record), *session.posargs)
