"""Chooses the base of a source tree: the vLLM that lends it compiled parts and dependencies."""

from __future__ import annotations

from collections.abc import Callable

from vllm_harness.targets.commit_wheels import commit_wheel_target
from vllm_harness.targets.fingerprints import Fingerprint, distance
from vllm_harness.targets.release_prints import learn_later_releases, release_prints
from vllm_harness.targets.releases import RELEASE, Say, is_installed, release_target, releases_folder
from vllm_harness.targets.source_tree import SourceTree
from vllm_harness.targets.target import Target


def choose_base(tree: SourceTree, default: Callable[[], Target], say: Say) -> Target:
    base, reason = _chosen(tree, default, say)
    say(f"The base of {tree.name} is {base.describe()}: {reason}. --base names another.")
    return base


def _chosen(tree: SourceTree, default: Callable[[], Target], say: Say) -> tuple[Target, str]:
    if tree.declarations.has_commit_wheels and (wheel := commit_wheel_target(tree.commits(), say)):
        return wheel, "vLLM built it from the tree's commit, or from where its branch began"
    if own := tree.declarations.fingerprint():
        version, differences = _nearest(own, tree.version)
        if differences and version == next(iter(release_prints())):
            learn_later_releases(say)
            version, differences = _nearest(own, tree.version)
        how = "the nearest to" if differences else "the same as"
        return release_target(version, say), f"its requirements and operators are {how} the tree's"
    if RELEASE.fullmatch(tree.version):
        return release_target(tree.version, say), "the tree's _version.py names it"
    return default(), "the tree has no requirements/ or csrc/ to choose by"


def _nearest(own: Fingerprint, stated: str) -> tuple[str, int]:
    """Of equally near releases, take the one that the tree names, an installed one, or the newest."""
    distances = {version: distance(own, marks) for version, marks in release_prints().items()}
    version = min(
        distances,
        key=lambda item: (distances[item], item != stated, not is_installed(releases_folder() / item)),
    )
    return version, distances[version]
