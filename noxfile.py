"""Development tasks. Arguments after `--` go to the tool that a session runs."""

import nox

nox.needs_version = ">=2025.2.9"
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml("pyproject.toml")


def install(session, *groups):
    session.install("-e", ".", *nox.project.dependency_groups(PROJECT, *groups))


@nox.session
def lint(session):
    """ruff on all code, and strict mypy on the source."""
    # mypy finds the four folders under their one import name only through a strict editable install.
    strict = ["--config-settings", "editable_mode=strict", "--reinstall-package", "vllm-harness"]
    session.install("-e", ".", *strict, *nox.project.dependency_groups(PROJECT, "lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("mypy", "-p", "vllm_harness")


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
def bench(session):
    """The speed goals."""
    install(session, "test")
    session.run("pytest", *(session.posargs or ["benchmarks", "-s"]))


@nox.session(default=False)
def rediscover(session):
    """Time to detection of real and planted bugs, by search alone. Takes names of suites or bugs."""
    install(session)
    session.run("python", "benchmarks/rediscover/run.py", *session.posargs)
