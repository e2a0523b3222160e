"""Makes a script that needs nothing of ours, from data and a driver.

A driver is a function in `inside/drivers/`. The script has the data, the definitions of ours that the
driver uses, and a call of the driver. Our source is read for this, and never run.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources

from vllm_harness.reports.trimming import Trimmer, bound_by

_PACKAGE, _WIDTH = "vllm_harness", 110


@dataclass(frozen=True)
class Ours:
    """A name at the top of one of our modules, such as Ours("kernels.batch", "Batch")."""

    module: str
    name: str


def standalone(heading: str, driver: Ours, data: Mapping[str, object]) -> str:
    """Return a script that calls the driver with the data. A dataclass in it becomes a SimpleNamespace."""
    entries, attributes = [driver, *(value for value in data.values() if isinstance(value, Ours))], set[str]()
    while (gathered := _Gathered(entries, attributes, data.get("case"))).attributes != attributes:
        attributes = gathered.attributes
    imports = {"from __future__ import annotations", "from types import SimpleNamespace", *gathered.imports}
    plain = {name: value for name, value in data.items() if not isinstance(value, Ours)}
    arguments = (value.name if isinstance(value, Ours) else name.upper() for name, value in data.items())
    sections = [
        "\n".join(textwrap.wrap(heading, _WIDTH, initial_indent="# ", subsequent_indent="# ")),
        "\n".join(sorted(imports, key=lambda line: ("__future__" not in line, line[0] == "f", line))),
        *(f"{name.upper()} = {_literal(value, attributes)}" for name, value in plain.items()),
        *map(ast.unparse, gathered.definitions.values()),
        f'if __name__ == "__main__":\n    {driver.name}({", ".join(arguments)})',
    ]
    return "\n\n".join(sections) + "\n"


def _literal(value: object, attributes: set[str], indent: str = "") -> str:
    """Return the value as source. A dataclass keeps only the fields and properties that are read."""
    inner = f"{indent}    "
    if dataclasses.is_dataclass(value):
        names = [
            name
            for name in sorted(attributes)
            if name[0] != "_" and not callable(getattr(value, name, callable))
        ]
        items = [f"{name}={_literal(getattr(value, name), attributes, inner)}" for name in names]
        opening, closing = "SimpleNamespace(", ")"
    elif isinstance(value, dict):
        items = [f"{key!r}: {_literal(item, attributes, inner)}" for key, item in value.items()]
        opening, closing = "{}"
    elif isinstance(value, list | tuple | frozenset):
        ordered = sorted(value) if isinstance(value, frozenset) else value
        items, (opening, closing) = [_literal(item, attributes, inner) for item in ordered], "[]"
    else:
        return repr(value)
    if len(whole := f"{opening}{', '.join(items)}{closing}") + len(inner) < _WIDTH - 20:
        return whole
    lines = [""]
    for item in items:
        lines += [""] * (bool(lines[-1]) and len(f"{inner}{lines[-1]}{item},") > _WIDTH)
        lines[-1] += f"{item}, "
    return "\n".join([opening, *(f"{inner}{line.rstrip()}" for line in lines), f"{indent}{closing}"])


class _Gathered:
    """What the entries use, each definition after those that it uses.

    A class keeps only the methods that are among `attributes`.
    """

    def __init__(self, entries: list[Ours], attributes: set[str], case: object) -> None:
        self._trimmer, self._homes = Trimmer(attributes, case), dict[str, str]()
        self.definitions: dict[tuple[str, int], ast.stmt] = {}  # by module and line
        self.imports: set[str] = set()
        self.attributes: set[str] = set()  # that the definitions read
        for entry in reversed(entries):
            self._add(entry.module, entry.name)

    def _add(self, module: str, name: str) -> None:
        statement = _bindings(module).get(name)
        if isinstance(statement, ast.ImportFrom) and (origin := statement.module or "").startswith(_PACKAGE):
            self._add(origin.removeprefix(f"{_PACKAGE}."), name)
        elif isinstance(statement, ast.Import | ast.ImportFrom):
            self.imports.add(ast.unparse(statement))
        elif statement and name in self._homes:
            assert self._homes[name] == module, f"{name} is in both {module} and {self._homes[name]}"
        elif statement:
            self._homes[name] = module
            trimmed = self._trimmer.visit(ast.parse(ast.unparse(statement)).body[0])
            for node in ast.walk(trimmed):
                if isinstance(node, ast.Name):
                    self._add(module, node.id)
                elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load):
                    self.attributes.add(node.attr)
            self.definitions[module, statement.lineno] = trimmed


@functools.cache
def _bindings(module: str) -> dict[str, ast.stmt]:
    """Return the statement that binds each name of a module. An import is cut down to that one name."""
    package, _, name = f"{_PACKAGE}.{module}".rpartition(".")
    source = (resources.files(package) / f"{name}.py").read_text(encoding="utf-8")
    return dict(item for statement in ast.parse(source).body for item in bound_by(statement))
