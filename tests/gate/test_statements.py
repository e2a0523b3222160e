"""What counts as changed, and what a place's number depends on."""

import pytest

from vllm_harness.inside.places import Outline
from vllm_harness.source.statements import changed_statements

SOURCE = '''"""A module."""
from __future__ import annotations
LIMIT = 3

def first(size):
    """Checks."""
    if size is None:
        return 0
    if size > LIMIT:
        size = min(size, 9)
        note(size)
    try:
        return size + 1
    except KeyError:
        return 2

@triton.jit
def kernel(x):
    if x:
        store(x)

def second():
    return 2
'''
SECOND = "def second():\n    return 2\n"


def outline(source):
    return Outline("vllm/a.py", source.encode())


def changed(source):
    return [item.text for item in changed_statements(outline(SOURCE), outline(source))]


def lost(source):
    """The first statement of each place that the new source lacks."""
    kept = {place.number for place in outline(source).places}
    return [place.texts[0][2:] for place in outline(SOURCE).places if place.number not in kept]


@pytest.mark.parametrize(
    ("find", "replace", "statements", "places"),
    [
        ("Checks.", "Other words.", [], []),
        ("    try:\n", "    # why\n\n    try:\n        # how\n", [], []),
        ("min(size, 9)", "min(\n            size, 9,\n        )", [], ["size = min(size, 9)"]),
        ("9)", "8)", ["size = min(size, 8)"], ["size = min(size, 9)"]),
        ("        note(size)\n", "", ["size = min(size, 9)"], ["size = min(size, 9)"]),
        ("size > LIMIT", "size >= LIMIT", ["if size >= LIMIT:"], ["if size > LIMIT:", "size = min(size, 9)"]),
        ("note(size)\n", "note(size)\n    else:\n        size = 1\n", ["size = 1"], ["if size > LIMIT:"]),
        (
            "        note(size)\n",
            "    note(size)\n",
            ["note(size)"],
            ["if size > LIMIT:", "size = min(size, 9)"],
        ),
        ("KeyError", "OSError", ["except OSError:"], ["if size > LIMIT:", "return 2"]),
        ("LIMIT = 3", "LIMIT = 4", ["LIMIT = 4"], ["from __future__ import annotations"]),
        ("store(x)", "store(-x)", ["store(-x)"], ["if x:"]),
    ],
)
def test_an_edit_changes_its_own_statements_and_places(find, replace, statements, places):
    source = SOURCE.replace(find, replace)
    assert (changed(source), lost(source)) == (statements, places)


def test_a_moved_function_has_no_changed_statement_but_changes_what_an_import_runs():
    source = SOURCE.replace(SECOND, "").replace("def first", f"{SECOND}\ndef first")
    assert (changed(source), lost(source)) == ([], ["from __future__ import annotations"])


def test_what_only_a_type_checker_reads_is_no_statement_to_run():
    assert changed(f"{SOURCE}if TYPE_CHECKING:\n    import torch\n") == ["if TYPE_CHECKING:"]
