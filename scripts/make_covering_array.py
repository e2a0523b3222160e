"""Rewrites strategies/engine/pairs.jsonl. Run it after changing FACTORS; it needs the group `scripts`."""

import json
from pathlib import Path

import covertable

from vllm_harness.strategies.engine.factors import FACTORS

rows = covertable.make({name: list(levels) for name, levels in FACTORS.items()})
text = "".join(json.dumps({name: row[name] for name in FACTORS}) + "\n" for row in rows)
(Path(__file__).parents[1] / "strategies" / "engine/pairs.jsonl").write_text(text)
