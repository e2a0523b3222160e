"""What counts as a difference, and where the search is steered."""

import random
from types import SimpleNamespace

from vllm_harness.inside.places import Outline
from vllm_harness.records.finding import Violation
from vllm_harness.records.outcome import ErrorSite, Outcome
from vllm_harness.records.trial import Trial
from vllm_harness.runner.comparing.behaviour import Behaviour, observe
from vllm_harness.runner.comparing.describing import change_of
from vllm_harness.runner.comparing.differences import differences
from vllm_harness.runner.comparing.pair import Comparison
from vllm_harness.source import words
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.combinations import Combinations
from vllm_harness.strategies.engine.factors import EP, METHOD
from vllm_harness.strategies.engine.option_space import Option, OptionSpace
from vllm_harness.strategies.scheduler.case import Trace


def accepted(settings=None, chosen=None, violations=()):
    outcome = Outcome("accepted", "config", chosen=chosen or {}, facts={"settings": settings or {}})
    return Behaviour(Trial(EngineCase(), outcome, None), violations)


def stopped(message, verdict="refused", stage="config"):
    site = ErrorSite("ValueError", "vllm/config.py", "verify")
    return Behaviour(Trial(EngineCase(), Outcome(verdict, stage, message, site), None))


def found(base, head):
    return [(item.kind, item.place) for item in differences(base, head, (None, None))]


def test_settings_and_choices_that_changed():
    base = accepted({"block_size": 16, "seed": 0}, {"backend": "FLASH_ATTN"})
    head = accepted({"block_size": 32, "seed": 0}, {"backend": "TRITON_ATTN"})
    assert found(base, head) == [("choice", ("chosen", "backend")), ("setting", ("settings", "block_size"))]


def test_a_new_field_is_no_change_but_a_section_that_was_dropped_is():
    assert found(accepted({"a.old": 1}), accepted({"a.old": 1, "a.new": 2})) == []
    assert found(accepted({"lora.rank": 8}), accepted({"lora": None})) == [("setting", ("settings", "lora"))]


def test_a_trace_that_is_scheduled_another_way_is_a_change():
    def played(**counts):
        return Behaviour(Trial(Trace(), Outcome("accepted", "serve", facts={"counts": counts}), None))

    base, head = played(requests=2, steps=4), played(requests=2, steps=5)
    assert found(base, base) == []
    changed = differences(base, head, (None, None))
    change = change_of("scheduler", Comparison(Trace(), base, head, changed), changed)
    assert change.summary == "counts is {'steps': 5}, was {'steps': 4}"


def test_an_engine_whose_values_go_wrong_is_a_change():
    case = EngineCase(upto="run")
    wrong, rough = (Violation(kind, "layer", kind, "") for kind in ("mismatch", "ignored-option"))

    def seen(*violations):
        trial = Trial(case, Outcome("accepted", "run"), None)
        return observe(SimpleNamespace(examine=lambda *_, **__: (trial, violations)), case)

    assert found(seen(), seen(wrong)) == [("result", None)]
    assert found(seen(), seen(rough)) == []


def test_a_workers_own_folder_is_no_change():
    base, head = (accepted({"cache": f"/tmp/vllm-harness-{name}/x"}) for name in ("abcd1234", "zz_9zz_9"))
    assert found(base, head) == []


def test_line_numbers_in_a_message_are_no_change():
    assert found(stopped("load at ops.py:10", "crashed"), stopped("load at ops.py:14", "crashed")) == []


def test_a_refusal_that_comes_later_is_a_change():
    assert found(stopped("no"), stopped("no", stage="build")) == [("stage", None)]


def test_the_reasons_of_one_guard_are_told_apart():
    one, other = (
        differences(accepted(), stopped(f"lacks {what}"), (None, None))[0] for what in ("lora", "pcp")
    )
    assert one.cause == other.cause
    assert one.variant != other.variant


def test_a_kernel_that_goes_wrong_is_a_change_unless_it_was_wrong_before():
    wrong = accepted(violations=(Violation("mismatch", "vllm/ops.py:kernel", "reference", "1 for 2"),))
    assert found(accepted(), wrong) == found(wrong, accepted()) == [("result", None)]
    assert found(wrong, wrong) == []


SOURCE = """
def verify(self):
    if self.unrelated:
        pass
    if (
        self.method == "dspark"
        and self.enable_lora
    ):
        limit = 1  # a remark
"""


def changed_words(*texts):
    return words.changed_words(*(Outline("file.py", text.encode()) for text in texts))


def test_changed_words_take_in_the_conditions_around_a_change():
    found = changed_words(SOURCE, SOURCE.replace("limit = 1", "limit = self.max_loras"))
    assert found == {"verify", "method", "dspark", "enable_lora", "limit", "max_loras"}


def test_moved_lines_and_comments_mention_nothing():
    assert changed_words(SOURCE, "\n\n" + SOURCE.replace("a remark", "another")) == set()


def test_a_level_that_needs_a_partner_is_crossed_with_the_rest():
    combinations = Combinations(EngineCase(), [OptionSpace()], set())
    for case in combinations.singles():
        if EP not in case.options:
            combinations.note_accepted(case)
        else:
            combinations.note_accepted(case.replace(model="moe"))
    triples = list(combinations.triples(0))
    assert all(EP in case.options and case.model == "moe" for case in triples)
    assert any(case.options.get(METHOD) == "eagle3" for case in triples)


def test_steps_favour_the_options_that_the_words_mention():
    space = OptionSpace(tuple(Option(f"option-{number}", (1, 2)) for number in range(100)))

    def hits(words):
        steps = Combinations(EngineCase(), [space], words).steps(random.Random(0), 100)
        return sum("option-7" in case.options for case in steps)

    assert hits({"option_7"}) > 30 > 5 > hits(set())


def test_a_crash_counts_only_with_a_config_json_that_could_be_real():
    crashed = stopped("TypeError", "crashed")
    garbled = EngineCase(model_config={"block_size": []}, odd_config=True)
    assert found(accepted(), crashed) == [("newly-crashes", None)]
    assert found(*(Behaviour(Trial(garbled, side.outcome, None)) for side in (accepted(), crashed))) == []
