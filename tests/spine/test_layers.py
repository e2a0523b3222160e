"""Imports run one way, and every subpackage is packaged."""

import ast
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
SETUP = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
# Each may import only those before it.
LAYERS = [
    "strategies",
    "errors",
    "kernels",
    "records",
    "inside",
    "inside.engine",
    "inside.kernels",
    "inside.speculative",
    "files",
    "targets",
    "workers",
    "oracles",
    "suites",
    "reports",
    "campaigns",
    "runner",
    "goldens",
    "gate",
    "diff",
    "cli",
    "pytest_plugin",
    "golden",
]


def modules():
    for package, folder in SETUP["package-dir"].items():
        for path in (ROOT / folder).rglob("*.py"):
            yield ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]), path


def layer_of(name):
    """None for the top package, which only names the public API, and for what is not ours."""
    own = [layer for layer in LAYERS if f"{name}.".startswith(f"vllm_harness.{layer}.")]
    return LAYERS.index(own[-1]) if own else None


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_module_imports_a_later_layer():
    layered = {name: path for name, path in modules() if name != "vllm_harness.__init__"}
    assert [name for name in layered if layer_of(name) is None] == []
    upward = [
        (name, imported)
        for name, path in layered.items()
        for imported in imports_of(path)
        if (layer_of(imported) or 0) > layer_of(name)
    ]
    assert upward == []


def test_every_subpackage_is_listed_for_the_wheel():
    assert {name.rpartition(".")[0] for name, _ in modules()} == set(SETUP["packages"])
