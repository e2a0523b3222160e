"""The `history` suite, on repositories that are made to order."""

import json
import subprocess
from pathlib import Path

import pytest

from vllm_harness.source.code_units import units_of

FILE, KERNEL = "vllm/limits.py", "csrc/copy.cu"
BUGGY, FIXED = "return length // block_size", "return (length + block_size - 1) // block_size"
GUARD = "    if block_size <= 0:\n        raise ValueError('the block size must be positive')\n"
SOURCE = f"""def blocks(length, block_size):
    {BUGGY}


def padded(length, multiple):
    return length + multiple - length % multiple
"""
TITLE = "[Bugfix] Count the last block (#123)"


@pytest.fixture
def history(repository, cli):
    """The fix is in the base, under a later commit. `run` judges the work tree."""

    def write(file, text):
        (repository.path / file).parent.mkdir(exist_ok=True)
        (repository.path / file).write_text(text)

    def edit(find, replace, file=FILE):
        text = (repository.path / file).read_text()
        assert find in text
        write(file, text.replace(find, replace))

    def run(*more, head=repository.path, base=None):
        sides = ["--vllm", head, "--since", base or repository.base]
        result = cli("check", *sides, "--only", "history", "--json", "out.json", *more)
        return result.status, json.loads(Path("out.json").read_text())

    write(FILE, SOURCE)
    write(KERNEL, "void copy(int n) {\n  int offset = block * stride;  // bytes\n  run(offset);\n}\n")
    repository.commit("Start")
    repository.fix = repository.commit(TITLE, BUGGY, FIXED, FILE).rpartition("@")[2]
    repository.base = repository.commit("Something else")
    repository.write, repository.edit, repository.run = write, edit, run
    return repository


def test_code_from_before_a_fix_is_a_finding_that_names_it_and_installs_nothing(history, toy_cache):
    history.edit(FIXED, "return (  # rounded\n        length // block_size\n    )")
    status, report = history.run("--annotations", "notes", "--junit", "x", "--html", "y", "--markdown", "z")
    (finding,) = report["findings"]
    assert (status, finding["kind"], finding["suite"]) == (1, "lost-fix", "history")
    case = {"commit": history.fix, "title": TITLE, "pull_request": 123, "lines": {FILE: [2]}}
    assert finding["case"] == {"type": "fix", **case}
    assert f"::error file={FILE},line=2," in Path("notes").read_text()
    assert not list(toy_cache.glob("releases/*"))


def test_a_stored_lost_fix_opens_again_and_says_how_to_see_it(history, cli):
    history.edit(FIXED, BUGGY)
    history.run()
    assert "check --only history" in cli("report", "out.json").out
    assert "run the command under its `replay`" in cli("replay", "out.json").failure


@pytest.mark.parametrize(
    ("find", "replace"),
    [
        (FIXED, "return (length+block_size-1)//block_size  # up"),
        (FIXED, "return -(-length // block_size)"),
        ("def blocks(", "def other():\n    pass\n\n\ndef blocks("),
    ],
)
def test_other_edits_pass(history, find, replace):
    history.edit(find, replace)
    status, report = history.run()
    assert (status, report["findings"]) == (0, [])


def test_a_fix_that_moves_to_another_file_is_not_undone(history):
    history.write("vllm/other.py", f"def blocks(length, block_size):\n    {FIXED}\n")
    history.edit(f"def blocks(length, block_size):\n    {FIXED}\n", "")
    status, report = history.run()
    assert (status, report["remarks"]) == (0, [])


@pytest.mark.parametrize("in_the_change", [False, True])
def test_renamed_files_are_followed(history, in_the_change):
    history.git("mv", FILE, "vllm/sizes.py")
    history.base = history.base if in_the_change else history.commit("Rename")
    history.edit(FIXED, BUGGY, "vllm/sizes.py")
    assert [finding["where"] for finding in history.run()[1]["findings"]] == ["vllm/sizes.py"]


def test_cuda_is_covered(history):
    wide = "int64_t offset = (int64_t)block * stride;"
    history.base = history.commit("Fix an overflow", "int offset = block * stride;", wide, KERNEL)
    history.edit(wide, "int offset =\n      block * stride;", KERNEL)
    assert [finding["case"]["lines"] for finding in history.run()[1]["findings"]] == [{KERNEL: [2]}]


def test_deleting_what_a_fix_added_is_a_note_on_the_line(history):
    history.base = history.commit("Fix a division by zero", f"    {FIXED}", f"{GUARD}    {FIXED}", FILE)
    history.edit(GUARD, "")
    status, report = history.run("--annotations", "notes")
    assert (status, report["findings"]) == (0, [])
    assert f"::warning file={FILE},line=2," in Path("notes").read_text()
    assert "deletes what was added by the fix" in report["remarks"][0]


def test_undoing_a_part_is_a_note(history):
    history.edit("length + multiple - length % multiple", "length + -length % multiple")
    history.base = history.commit("Fix both", FIXED, "return math.ceil(length / block_size)", FILE)
    history.edit("length + -length % multiple", "length + multiple - length % multiple")
    status, report = history.run()
    assert (status, "undoes a part of the fix" in report["remarks"][0]) == (0, True)


@pytest.mark.parametrize(
    ("message", "status"),
    [
        (f'Revert "{TITLE}"', 0),
        ("Go back\n\nThis reverts commit {fix}.", 0),
        ("Revert #123, which was wrong", 0),
        ("Merge main", 1),
        ('Revert "Something else"\n\nThis reverts commit 0123456789abcdef.', 1),
    ],
)
def test_a_revert_passes_if_a_message_names_the_fix(history, message, status):
    history.commit(message.format(fix=history.fix), FIXED, BUGGY, FILE)
    assert history.run(head=history.commit("Later"))[0] == status


def test_an_acknowledged_one_passes(history):
    history.edit(FIXED, BUGGY)
    name = history.run()[1]["findings"][0]["id"]
    Path("meant.toml").write_text(f'format = 1\n[[change]]\nid = "{name}"\nreason = "It was wrong."')
    status, report = history.run("--acknowledged", "meant.toml")
    assert (status, report["findings"][0]["known"]) == (0, True)


def test_a_branch_has_not_undone_a_fix_that_main_gained_later(history):
    history.git("checkout", "--quiet", "-b", "branch", f"{history.fix}^")
    assert history.run(head=history.commit("A feature"))[0] == 0
    assert history.run(head=f"{history.path}@{history.fix}^")[0] == 1  # which only goes back


@pytest.fixture
def clone(history, tmp_path):
    def make(*options):
        history.git("config", "uploadpack.allowFilter", "true")
        history.git("clone", "--quiet", *options, f"file://{history.path}", path := tmp_path / "clone")
        (path / FILE).write_text((path / FILE).read_text().replace(FIXED, BUGGY))
        return {"head": path, "base": f"{path}@HEAD"}

    return make


@pytest.mark.parametrize(
    ("depth", "status", "words"), [(1, 2, "not checked"), (2, 0, "2 commits"), (3, 1, "3 commits")]
)
def test_a_shallow_clone_says_how_far_it_looked(history, clone, depth, status, words):
    ended, report = history.run(**clone(f"--depth={depth}"))
    (said,) = report["remarks"] + report["problems"]
    assert (ended, words in said, "fetch --unshallow" in said) == (status, True, True)


def test_a_blobless_clone_is_fetched_in_batches(history, clone):
    for number in range(12):
        history.commit(f"Fix number {number}", "def padded", f"LIMIT_{number} = {number}\ndef padded", FILE)
    sides = clone("--filter=blob:none")
    assert history.run(**sides)[0] == 1
    assert len(list(sides["head"].glob(".git/objects/pack/*.pack"))) <= 4  # the clone's own are two


def test_without_history_it_is_not_checked(history):
    subprocess.run(["cp", "-r", history.path / "vllm", "."], check=True)
    status, report = history.run(head=".", base=".")
    assert (status, report["problems"]) == (2, ["history: not checked, since git holds neither side"])


def test_units_ignore_layout_and_keep_the_order_of_operands():
    def units(text):
        return set(units_of("file.py", text.encode()))

    call = "total = combine(first_argument_of_many, second_argument_of_many, scale=a - b, name='x')"
    spread = call.replace("(", "(\n    ").replace(", ", ",  # why\n    ").replace("'x')", '"x",\n)')
    assert (
        units(call)
        == units(f'"""A docstring."""\nimport os\n{spread}\n')
        != units(call.replace("a - b", "b - a"))
    )
