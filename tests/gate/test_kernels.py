"""Code that another compiler reads: Triton's kernels, and what Dynamo traces."""

import subprocess
import sys

from vllm_harness.runner.following.watching import WatchedSession
from vllm_harness.source.edits import Edits
from vllm_harness.strategies.kernel.corpus import read_corpus
from vllm_harness.suites.base import SuiteOptions
from vllm_harness.targets.overlay import edited_target

MERGE = "vllm/v1/attention/ops/triton_merge_attn_states.py"
KERNELS = """
@triton.jit
def helper(x):
    return x + 1

@triton.jit
def outer(x):
    helper(x)

@triton.jit
def other(x):
    pass
"""
LAUNCHES = """
from vllm.kernels import other, outer as renamed

def launch(x):
    if x:
        renamed[1](x)
    else:
        other[1](x)
"""
TRACED = """
import sys, torch
from vllm_harness.inside import probes
sys.path.insert(0, ".")
probes.Recorder({"lines": [["vllm/__init__.py", [3, 4]]], "everywhere": True, "cache": "."})
import vllm
print(torch.compile(vllm.forward, backend="eager", fullgraph=True)(torch.ones(2)).tolist())
print([(number & 0xFFFFFFFF) >> 2 for number in probes._take_log() if probes.kind_of(number) == probes.LINE])
"""


def test_a_change_to_a_helper_leads_to_the_branch_that_launches_its_kernel(toy):
    base = edited_target(toy, {"vllm/kernels.py": KERNELS, "vllm/launches.py": LAUNCHES})
    edits = Edits(base, edited_target(base, {"vllm/kernels.py": KERNELS.replace("+ 1", "+ 2")}))
    assert [place.texts for place in edits.kernel_users if not place.is_kernel] == [["2 renamed[1](x)"]]
    assert {place.function for place in edits.launched_through(edits.statements[0].place)} == {
        "helper",
        "outer",
    }


def test_dynamo_traces_through_probes_and_they_record(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").write_text(
        "def forward(x):\n    if x.ndim == 1:\n        return x + 1\n    return x\n"
    )
    done = subprocess.run([sys.executable, "-P", "-c", TRACED], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout == "[2.0, 2.0]\n[3]\n", done.stderr


def test_statements_of_a_real_kernel_are_followed_on_the_interpreter(pinned_target):
    source, line = (pinned_target.package.parent / MERGE).read_text(), "    out_se = p_se + s_se\n"
    edited = source.replace(line, "    out_se = s_se + p_se\n    if HEAD_SIZE < 0:\n        out_se += 1\n")
    edits = Edits(pinned_target, edited_target(pinned_target, {MERGE: edited}))
    case = next(case for case in read_corpus(production=False) if case.kernel == "merge")
    with WatchedSession(edits, SuiteOptions(), 1, everywhere=False) as session:
        assert session.judge("kernels", case) == []
    assert (len(edits.statements), [item.text for item in session.not_run()]) == (3, ["out_se += 1"])
