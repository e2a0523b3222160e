"""A source tree chooses its base, and gets what that lacks. Wheels come from a folder or from loopback."""

import functools
import http.server
import json
import socket
import subprocess
import tarfile
import threading

import pytest

from vllm_harness.errors import HarnessError
from vllm_harness.runner.session import Session
from vllm_harness.targets import release_prints
from vllm_harness.targets.pruning import cache_parts
from vllm_harness.targets.resolve import resolve_pair, resolve_target
from vllm_harness.targets.source_tree import SourceTree

from ..spine.test_targets import git
from ..spine.toy.fixtures import make_environment, make_tree
from ..spine.toy.suite import case
from ..spine.toy.wheels import use_only, write_wheel

RELEASES = {
    "9.0.0": (["old-part"], ["a(int x)", "b(int x)"]),
    "9.1.0": (["old-part"], ["a(int x)", "b(int x, int y)", "c(int x)"]),
}


def tree_with(folder, requirements, schemas, init=""):
    make_tree(folder, init)
    for name, text in {
        "requirements/common.txt": "# what it needs\n--pre\n"
        + "".join(f"{item}  # why\n" for item in requirements),
        "csrc/torch_bindings.cpp": "".join(
            f'ops.def(\n  "{item}"  // one\n  " -> ()");\n' for item in schemas
        ),
        "setup.py": "# https://wheels.vllm.ai\n",
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def index(toy, monkeypatch, tmp_path):
    (wheels := tmp_path / "wheels").mkdir()
    prints = {}
    for version, declared in RELEASES.items():
        write_wheel(wheels, "vllm", version)
        prints[version] = SourceTree(tree_with(tmp_path / version, *declared)).declarations.fingerprint()
    (known := tmp_path / "prints.json").write_text(release_prints.as_json(prints))
    monkeypatch.setattr(release_prints, "COMMITTED", known)
    use_only(wheels, monkeypatch, offline=False)
    return wheels


def resolved(spec, base=None):
    said = []
    return resolve_target(str(spec), base, said.append), "\n".join(said)


def committed(tree):
    git(tree, "init", "-q", "-b", "main")
    git(tree, "add", ".")
    git(tree, "commit", "-qm", "first")
    return git(tree, "rev-parse", "HEAD")


@pytest.mark.parametrize(
    ("schemas", "version", "words"),
    [
        (RELEASES["9.0.0"][1], "9.0.0", "the same as"),
        ([*RELEASES["9.1.0"][1], "d(int x)"], "9.1.0", "the nearest to"),
    ],
)
def test_a_tree_and_its_commit_take_the_nearest_release_and_say_so(index, tmp_path, schemas, version, words):
    committed(tree := tree_with(tmp_path / "tree", ["old-part"], schemas))
    for spec in (tree, f"{tree}@main"):
        target, said = resolved(spec)
        assert (target.base.name, f"is vLLM {version}: " in said, words in said) == (version, True, True)


def test_a_release_that_is_newer_than_the_harness_is_learned_from_the_index(index, tmp_path):
    tree = tree_with(tmp_path / "vllm-9.2.0", ["old-part"], [*RELEASES["9.1.0"][1], "d(int x)"])
    write_wheel(index, "vllm", "9.2.0")
    with tarfile.open(index / "vllm-9.2.0.tar.gz", "w:gz") as archive:
        archive.add(tree, tree.name)
    assert resolved(tree)[0].base.name == "9.2.0"


def test_the_two_sides_of_a_change_share_a_base(index, tmp_path):
    head, old = resolve_pair(str(tmp_path / "9.1.0"), str(tmp_path / "9.0.0"), None, print)
    assert head.base == old.base


def test_what_the_base_lacks_goes_into_the_cache_and_not_into_the_base(index, tmp_path):
    write_wheel(index, "new_part", "2.0", ["its_helper"])
    write_wheel(index, "its_helper", "1.0")
    base = make_environment(tmp_path / "base")
    before = set(base.rglob("*"))
    needs = ["new-part >= 2", "torch==99", 'other; sys_platform == "none"']
    tree = tree_with(tmp_path / "tree", needs, [], init="import new_part, its_helper")
    target, said = resolved(tree, str(base))
    with Session(target, jobs=1) as session:
        assert session.run(case()).verdict == "accepted"
    assert ("lacks: new-part>=2" in said, set(base.rglob("*"))) == (True, before)
    assert resolved(tree, str(base)) == (target, "")


def test_a_requirement_that_cannot_be_had_ends_with_advice(index, toy, tmp_path):
    target, said = resolved(tree_with(tmp_path / "tree", ["nowhere"], [], init="import nowhere"), toy.name)
    assert "Going on without them" in said
    with (
        Session(target, jobs=1) as session,
        pytest.raises(HarnessError, match=r"(?s)named 'nowhere'.*add it to"),
    ):
        session.run(case())


@pytest.mark.parametrize("ignored", ["", "vllm/third_party/deep_gemm/\nvllm/vllm_flash_attn/*\n"])
def test_a_vendored_file_that_the_tree_deleted_stays_deleted(toy, tmp_path, ignored):
    base = resolve_target(str(make_environment(tmp_path / "base")))
    made = {"third_party/deep_gemm/__init__.py", "vllm_flash_attn/cute/interface.py"}
    for name in (*made, "third_party/pynvml.py", "third_party/fla/ops.py", "vllm_flash_attn/__init__.py"):
        (base.package / name).parent.mkdir(parents=True, exist_ok=True)
        (base.package / name).touch()
    (make_tree(tmp_path / "tree") / ".gitignore").write_text(ignored)
    package = resolve_target(str(tmp_path / "tree"), base.name).package
    listed = subprocess.check_output(
        ["find", "-L", ".", "-mindepth", "2", "-type", "f"], cwd=package, text=True
    )
    assert set(listed.replace("./", "").split()) == made


@pytest.fixture
def published(index, monkeypatch, tmp_path):
    """Gives a commit a wheel, on a server like vLLM's."""
    (root := tmp_path / "published").mkdir()
    server = http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(http.server.SimpleHTTPRequestHandler, directory=root)
    )
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setenv("VLLM_HARNESS_WHEELS", f"http://127.0.0.1:{server.server_port}")

    def publish(commit):
        (root / commit / "vllm").mkdir(parents=True)
        wheel = write_wheel(root / commit, "vllm", "9.1.1.dev7")
        listed = [
            {"package_name": "vllm", "platform_tag": f"manylinux_2_28_{machine}", "path": f"../{name}"}
            for machine, name in (("aarch64", "other.whl"), ("x86_64", wheel.name))
        ]
        (root / commit / "vllm" / "metadata.json").write_text(json.dumps(listed))

    yield publish
    server.shutdown()
    server.server_close()


def test_a_branch_takes_the_wheel_of_the_commit_that_it_began_at(published, tmp_path):
    began = committed(tree := tree_with(tmp_path / "tree", [], RELEASES["9.1.0"][1]))
    git(tree, "switch", "-qc", "work")
    git(tree, "commit", "-qm", "second", "--allow-empty")
    assert resolved(tree)[0].base.name == "9.1.0"
    published(began)
    target, said = resolved(tree)
    assert (target.version, "vLLM built it from" in said) == ("9.1.1.dev7", True)
    assert resolve_target(*target.arguments()[1::2]) == target
    assert f"commit-{began[:12]}" in [part.name for part in cache_parts()]


def test_a_server_that_never_answers_is_asked_once(index, monkeypatch, tmp_path):
    committed(tree := tree_with(tmp_path / "tree", *RELEASES["9.0.0"]))
    git(tree, "switch", "-qc", "work")
    git(tree, "commit", "-qm", "second", "--allow-empty")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("VLLM_HARNESS_WHEELS", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert resolved(tree)[0].base.name == "9.0.0"
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()
