"""Each oracle fires on a fault planted in vLLM. One copy holds them all, and `--seed` says which is on."""

import pytest

from vllm_harness.commands.check import run_check
from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.runner.matching import Matcher
from vllm_harness.runner.session import Session
from vllm_harness.strategies.scheduler.actions import Abort, Add, Reset, Run, Step
from vllm_harness.strategies.scheduler.case import Layer, Trace
from vllm_harness.targets.overlay import edited_target

SCHEDULER, MANAGERS = "core/sched/scheduler.py", "core/single_type_kv_cache_manager.py"
# A file under vllm/v1, a text in it, and what takes its place. ON is true when the fault is.
FAULTS = {
    "whole hit": ("request.py", "limits = (self.num_tokens - 1,", "limits = (self.num_tokens - (not ON),"),
    "preemption keeps blocks": (
        SCHEDULER,
        "self._free_request_blocks(request)\n        self.encoder",
        "ON or self._free_request_blocks(request)\n        self.encoder",
    ),
    "null block counted": (
        "core/kv_cache_planning.py",
        "        memory - block_bytes\n",
        "        memory - block_bytes * (not ON)\n",
    ),
    "salt ignored": ("request.py", "| None = cache_salt", "| None = None if ON else cache_salt"),
    "window short": (
        MANAGERS,
        "max(0, num_computed_tokens - self.num_ret",
        "max(0, ON + num_computed_tokens - self.num_ret",
    ),
    "state shared too soon": (
        "core/block_pool.py",
        "return block.block_id in self._unmaterialized_block_ids",
        "return block.block_id in self._unmaterialized_block_ids and not ON",
    ),
    "copies are chained": (
        SCHEDULER,
        "= kv_cache_block_copies or None",
        "= [*kv_cache_block_copies, *(type(c)(*c[::-1]) for c in kv_cache_block_copies if ON)] or None",
    ),
    "no lookahead": (
        SCHEDULER,
        "= vllm_config.num_lookahead_tokens",
        "= 0 if ON else vllm_config.num_lookahead_tokens",
    ),
    "rejections kept": (
        SCHEDULER,
        "num_computed_tokens -= num_rejected",
        "num_computed_tokens -= num_rejected * (not ON)",
    ),
    "one adapter more": (SCHEDULER, "_loras) == max_loras", "_loras) == max_loras + ON"),
    "one token more": ("core/sched/utils.py", ">= request.max_tokens", ">= request.max_tokens + ON"),
    "end keeps blocks": (
        SCHEDULER,
        "self._free_request_blocks(request)\n        del",
        "ON or self._free_request_blocks(request)\n        del",
    ),
    "reset does nothing": (
        SCHEDULER,
        "successful = self.kv_cache_manager",
        "successful = ON or self.kv_cache_manager",
    ),
    "abort frees a load": (
        SCHEDULER,
        "if not delay_free_blocks:",
        "if ON: self._free_request_blocks(request)\n        if not delay_free_blocks:",
    ),
    "no fence": (SCHEDULER, "self.defer_block_free = True", "self.defer_block_free = not ON"),
    "tight budgets wait": (
        SCHEDULER,
        "request = request_queue.peek_request()\n",
        "request = request_queue.peek_request()\n"
        "                if ON and token_budget <= self.num_spec_tokens + 1:\n                    break\n",
    ),
    "image kept": (SCHEDULER, "free_encoder_mm_hashes=self.", "free_encoder_mm_hashes=[] if ON else self."),
}
SWITCH = ("engine/core.py", "        load_general_plugins()\n")


def add(request, *runs, **fields):
    return Add(request, tuple(Run(run) if isinstance(run, int) else run for run in runs), **fields)


def with_fault(fault, trace):
    return trace.replace(options=trace.options | {"seed": 1 + list(FAULTS).index(fault)})


@pytest.fixture(scope="module")
def planted(pinned_target):
    switch = (*SWITCH, f"{SWITCH[1]}        __import__('vllm').fault = vllm_config.model_config.seed\n")
    texts = {}
    for number, (file, old, new) in enumerate((switch, *FAULTS.values())):
        path = f"vllm/v1/{file}"
        text = texts.get(path) or (pinned_target.package.parent / path).read_text()
        assert text.count(old) == 1, (file, old)
        texts[path] = text.replace(old, new.replace("ON", f"(__import__('vllm').fault == {number})"))
    with Session(edited_target(pinned_target, texts), jobs=1) as session:
        yield session


LOADS = {"connector": "consumer", "max_len": 12}
OTHER = Run(11, 300)


@pytest.mark.parametrize(
    ("fault", "trace", "words"),
    [
        ("salt ignored", Trace((add(0, 5), Step(), add(1, 5, salt=1))), "reads the wrong slot"),
        ("window short", Trace((add(0, 9), Step(), add(1, 9)), (Layer("sliding", 6),)), "needs token 3"),
        (
            "state shared too soon",
            Trace((add(0, 5), add(1, 5)), (Layer("mamba"),), spare=4),
            "needs the state after 4",
        ),
        (
            "no lookahead",
            Trace((add(0, 4, max_tokens=4),), drafter="eagle", drafts=3),
            "no block was allocated",
        ),
        (
            "rejections kept",
            Trace((add(0, 2, max_tokens=6),), drafter="ngram", async_scheduling=False),
            "loses count",
        ),
        (
            "one adapter more",
            Trace((add(0, 2, adapter=1), add(1, 2, adapter=2)), adapters=1),
            "too many adapters",
        ),
        ("one token more", Trace((add(0, 2),)), "ends in the wrong way"),
        ("end keeps blocks", Trace((add(0, 2),)), "7 of 8"),
        ("null block counted", Trace((add(0, 31),)), "never ends"),
        ("reset does nothing", Trace((add(0, 5), Step(2), Reset(), add(1, 5))), "blank or stale"),
        (
            "abort frees a load",
            Trace(
                (add(0, 9, remote=9), Step(), Abort(0), add(1, Run(9, 300), max_tokens=3), Step()), **LOADS
            ),
            "reads the wrong slot",
        ),
        (
            "no fence",
            Trace(
                (add(0, 9, max_tokens=3), Step(), Abort(0), add(1, OTHER, remote=11)),
                async_scheduling=True,
                **LOADS,
            ),
            "races",
        ),
        (
            "image kept",
            Trace((add(0, Run(16, image=1)), add(1, Run(16, image=2))), images=True, budget=16),
            "too many image tokens in the encoder's cache",
        ),
    ],
    ids=lambda value: value if value in list(FAULTS) else "",
)
def test_an_oracle_fires_with_the_fault_and_not_without(planted, fault, trace, words):
    trial, violations = planted.examine("scheduler", trace)
    assert (trial.outcome.verdict, violations) == ("accepted", []), trial.outcome.message
    (violation,) = planted.judge("scheduler", with_fault(fault, trace))
    assert words in violation.message


def test_a_copy_of_a_copy_within_one_step_is_a_breach(planted):
    first, second, third = add(0, 5), add(1, 5, 1, 7), add(2, 5, 1, 2, 1)
    engine = {"layers": (Layer(scale=2), Layer("mamba")), "max_len": 14, "budget": 13, "spare": 9}
    together = Trace((first, second, third), options={"prefix-match-unit": 2}, **engine)
    (violation,) = planted.judge("scheduler", with_fault("copies are chained", together))
    assert "copies from a block that it also copies to" in violation.message
    assert planted.judge("scheduler", together) == []


def test_a_known_hang_excuses_no_other(planted):
    (entry,) = [item for item in read_known(built_in_list()).finding if item.id == "fail-open-2bd8-f7cb6068"]
    matcher = Matcher(planted, "scheduler", [entry])
    for trace, excuse in ((entry.case, entry), (with_fault("tight budgets wait", entry.case), None)):
        assert matcher.replay(entry).own
        (hang,) = planted.judge("scheduler", trace)
        assert ("never ends" in hang.message, matcher.excuse(trace, hang)) == (True, excuse)


@pytest.mark.parametrize("fault", ["whole hit", "preemption keeps blocks", "null block counted"])
def test_check_finds_it_unaided_in_ten_steps_or_fewer(planted, monkeypatch, fault):
    suite = planted.suite("scheduler")
    first = [with_fault(fault, trace) for trace in suite.check_cases()[:6]]
    monkeypatch.setattr(suite, "check_cases", lambda: first)
    report = run_check(planted, ["scheduler"])
    assert report.exit_status == 1
    assert all("seed" in item.case.options and len(item.case.steps) <= 10 for item in report.findings)


def test_with_no_fault_check_is_quiet_and_says_what_it_ran(planted, monkeypatch):
    suite = planted.suite("scheduler")
    first = [trace for trace in suite.check_cases()[:66] if planted.run(trace).verdict == "accepted"]
    monkeypatch.setattr(suite, "check_cases", lambda: first)
    report = run_check(planted, ["scheduler"], known=read_known(built_in_list()))
    assert (report.exit_status, report.fixed) == (0, [])
    result = report.suites["scheduler"]
    assert result.notes["counts"]["preemptions"] and result.notes["counts"]["prefix hits"]
    assert 0.6 < result.notes["largest_line_coverage"] < 1
    assert f"({result.notes['largest_line_coverage']:.0%})" in result.lines[1]


def test_what_vllm_refuses_or_lacks_is_no_finding_and_no_pass(planted):
    refused, violations = planted.examine("scheduler", Trace(budget=2))
    assert (refused.outcome.verdict, violations) == ("refused", [])
    assert planted.run(Trace(options={"go-slowly": True})).verdict == "unsupported"
    suite = type(planted.suite("scheduler"))(planted.options, planted.run)
    suite.observe(planted.examine("scheduler", Trace(budget=2, adapters=1))[0])
    assert suite.gaps(whole=True) == ["every trace with adapters was refused"]
