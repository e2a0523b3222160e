"""Adds the releases that the package index has gained to harness/targets/release_prints.json."""

from vllm_harness.targets.release_prints import COMMITTED, as_json, learn_later_releases, release_prints

learn_later_releases(print)
COMMITTED.write_text(as_json(release_prints()))
