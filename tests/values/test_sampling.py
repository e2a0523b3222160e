"""Each oracle for a feature of sampling fires on an answer that breaks it, and is quiet on a right one."""

import dataclasses
import math
import runpy
from pathlib import Path

import pytest
import torch
from hypothesis import find, given, settings
from hypothesis import strategies as st

from vllm_harness import Session
from vllm_harness.inside.engine.values.sampling.asks import Ask
from vllm_harness.inside.engine.values.sampling.choices import _kept
from vllm_harness.inside.engine.values.sampling.replies import Completion, Reply
from vllm_harness.inside.engine.values.sampling.serving import breaches_of
from vllm_harness.strategies import EngineCase, Request, Sampling, request_lists, requests
from vllm_harness.strategies.engine.feature_requests import FEATURE_REQUESTS
from vllm_harness.strategies.engine.runs import EAGER, HALF, IN_PROCESS, run_case, run_corpus, serving
from vllm_harness.strategies.models.parts import spelling_tokenizer_files
from vllm_harness.suites.config.oracles.values import broken_features

BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/sampling_faults.py"))
FEATURES = run_case(EngineCase(), "qwen3", HALF, EAGER, serving(*FEATURE_REQUESTS))
# At every position the model likes "n" best, then "o", and so on. The last token is EOS.
LETTERS, EOS = "noyest", 6
LOGITS = torch.tensor([3.0, 2.0, 1.0, 0.0, -1.0, -2.0, -3.0])
TRUE = LOGITS.log_softmax(0).tolist()


def decode(tokens):
    return "".join(LETTERS[token : token + 1] for token in tokens)


def reply(text, ask=None, given=None, **features):
    """In `text`, "." is EOS. Unless told otherwise, the answer has the length that was asked for."""
    tokens = [f"{LETTERS}.".index(letter) for letter in text]
    asked = Ask([5, 0], len(tokens), Sampling(**features), frozenset([EOS]))
    completion = Completion(tokens, decode(tokens), "length")
    return Reply(
        dataclasses.replace(asked, **ask or {}),
        dataclasses.replace(completion, **given or {}),
        LOGITS.expand(2 + len(tokens), -1),
        0.01,
        decode,
    )


def beams(*texts, off=0.0):
    totals = (sum(TRUE[LETTERS.index(letter)] for letter in text) + off for text in texts)
    return [
        reply(text, None, {"cumulative_logprob": total}, beams=2)
        for text, total in zip(texts, totals, strict=True)
    ]


def listing(value, rank=1):
    return {"logprobs": [{0: (value, rank)}], "cumulative_logprob": value}


def stopped(reason, text):
    return {"finish_reason": "stop", "stop_reason": reason, "text": text}


STOP_O, NO_NO = {"stop_tokens": [1], "bias": {1: 5.0}, "max_tokens": 4}, {"bad_word": [0, 0]}
FORCED, STRING = {"bias": {EOS: 100.0}, "max_tokens": 3}, {"stop_string": "nn", "max_tokens": 3}
EVEN = {"bias": {1: 0.9, 2: 1.9, 3: 2.9, 4: 3.9}}
# The feature, a right answer, and a wrong one.
EXAMPLES = [
    ("temperature", reply("nn"), reply("no")),
    ("logit_bias", reply("y", {"bias": {2: 5.0}}), reply("n", {"bias": {2: 5.0}})),
    ("repetition_penalty", reply("oy", repetition_penalty=4.0), reply("oo", repetition_penalty=4.0)),
    ("presence_penalty", reply("non", presence_penalty=1.5), reply("onn", presence_penalty=1.5)),
    ("frequency_penalty", reply("nno", frequency_penalty=0.75), reply("nnn", frequency_penalty=0.75)),
    ("allowed_token_ids", reply("y", {"allowed": [2, 3]}), reply("n", {"allowed": [2, 3]})),
    ("bad_words", reply("non", NO_NO), reply("nno", NO_NO)),
    ("max_tokens", reply("nn"), reply("nn", {"max_tokens": 1})),
    ("max_tokens", reply("nn"), reply("nn", {"max_tokens": 3})),
    ("stop_token_ids", reply("o", STOP_O, stopped(1, "")), reply("oooo", STOP_O)),
    ("stop_token_ids", reply("o", STOP_O, stopped(1, "")), reply("o", STOP_O, stopped(None, ""))),
    (
        "min_tokens",
        reply("no", STOP_O, stopped(1, "n"), min_tokens=1),
        reply("o", STOP_O, stopped(1, ""), min_tokens=1),
    ),
    ("ignore_eos", reply(".", FORCED, stopped(None, "")), reply("...", FORCED)),
    ("ignore_eos", reply("...", FORCED, eos="ignored"), reply(".", FORCED, stopped(None, ""), eos="ignored")),
    ("stop", reply("nn", STRING, stopped("nn", "")), reply("nnn", STRING)),
    (
        "stop",
        reply("nnn", STRING, stopped("nn", "n"), min_tokens=2),
        reply("nn", STRING, stopped("nn", "nn")),
    ),
    (
        "stop",
        reply("nn", STRING, stopped("nn", "nn"), include_stop_str_in_output=True),
        reply("nn", STRING, stopped("nn", ""), include_stop_str_in_output=True),
    ),
    (
        "detokenize",
        reply("o", STOP_O, stopped(1, "o"), include_stop_str_in_output=True),
        reply("o", STOP_O, stopped(1, ""), include_stop_str_in_output=True),
    ),
    ("top_k", reply("n" * 70 + "o", temperature=2.0, top_k=2), reply("n" * 70, temperature=2.0, top_k=2)),
    ("top_p", reply("n" * 70 + "o", temperature=1.0, top_p=0.8), reply("n" * 70, temperature=1.0, top_p=0.8)),
    ("min_p", reply("no" * 20, temperature=2.0, min_p=0.3), reply("no" * 70, temperature=2.0, min_p=0.3)),
    ("logprobs", reply("n", None, listing(TRUE[0]), logprobs=0), reply("n", logprobs=0)),
    ("detokenize", reply("nn"), reply("nn", None, {"text": "n"})),
    ("top_k", reply("o", temperature=1.0, top_k=2), reply("y", temperature=1.0, top_k=2)),
    ("top_p", reply("o", temperature=1.0, top_p=0.8), reply("y", temperature=1.0, top_p=0.8)),
    ("min_p", reply("y", temperature=2.0, min_p=0.3), reply("y", temperature=1.0, min_p=0.3)),
    ("temperature", reply("nonynnoe", temperature=1.0), reply("nonynnoe", temperature=0.1)),
    ("temperature", reply("n" * 200, EVEN, temperature=0.02), reply("n" * 200, EVEN, temperature=2.0)),
    ("logprobs", reply("n", None, listing(TRUE[0]), logprobs=1), reply("n", None, listing(-1.0), logprobs=1)),
    ("logprobs", reply("n"), reply("n", None, listing(TRUE[0], rank=2), logprobs=1)),
    (
        "prompt_logprobs",
        reply("n", None, {"prompt_logprobs": [{0: (TRUE[0], 1)}]}, prompt_logprobs=1),
        reply("n", prompt_logprobs=1),
    ),
    ("structured_outputs", reply("ye", grammar="choice"), reply("nn", grammar="choice")),
    (
        "structured_outputs",
        reply("nyes", {"end_of_reasoning": 0}, grammar="choice"),
        reply("noo", {"end_of_reasoning": 0}, grammar="choice"),
    ),
    ("n", [reply(text, temperature=1.0, n=2) for text in ("no", "on")], reply("no", temperature=1.0, n=2)),
    ("n", [reply("no", temperature=2.0, n=2)] * 2, [reply("noyenoyn" * 4, temperature=2.0, n=3)] * 3),
    ("beam_width", beams("nn", "no"), beams("no", "nn")),
    ("beam_width", beams("nn", "on"), beams("nn", "ny")),
    ("beam_width", beams("nn", "no"), beams("nn", "no", off=math.log(2))),
]


@pytest.mark.parametrize(("feature", "right", "wrong"), EXAMPLES, ids=[row[0] for row in EXAMPLES])
def test_an_oracle_tells_a_right_answer_from_a_wrong_one(feature, right, wrong):
    right, wrong = (list(breaches_of(item if isinstance(item, list) else [item])) for item in (right, wrong))
    assert (right, [breach.feature for breach in wrong[:1]]) == ([], [feature])


def test_a_wrong_count_of_logprobs_neither_hides_nor_shares_a_cause_with_a_wrong_value():
    replies = reply("n", logprobs=0), reply("n", None, listing(TRUE[0] - 1), logprobs=0)
    breaches = [next(breaches_of([item])).of_request(number) for number, item in enumerate(replies)]
    first, second = broken_features([Request(), Request()], breaches)
    assert first.where == second.where and first.cause != second.cause


@settings(deadline=None)
@given(
    st.integers(0, 2**31), st.sampled_from([0, 1, 3]), st.sampled_from([1, 0.6]), st.sampled_from([0, 0.3])
)
def test_the_filters_bounds_hold_for_any_rounding_within_the_error(seed, top_k, top_p, min_p):
    generator, error = torch.Generator().manual_seed(seed), 0.05
    scores = torch.randn(7, generator=generator).double() / 2
    chances = (scores + error * torch.randn(7, generator=generator).sign()).softmax(0)
    best = chances.argsort(descending=True)[: top_k or None]
    best = best[chances[best] >= min_p * chances.max()]
    kept = torch.isin(
        torch.arange(7), best[chances[best].cumsum(0) - chances[best] < top_p * chances[best].sum()]
    )
    asked = reply("n", temperature=1.0, top_k=top_k, top_p=top_p, min_p=min_p)
    sure, possible = (_kept(asked, scores, slack)["top_p"] for slack in (-2.01 * error, 2.01 * error))
    assert (sure <= kept).all() and (kept <= possible).all()


@given(request_lists())
def test_drawn_requests_survive_being_stored_and_shrink_to_valid_ones(served):
    case = EngineCase(upto="run", requests=served)
    assert EngineCase.from_json(case.to_json()) == case
    assert case not in list(case.simpler())


def test_a_request_shrinks_to_the_feature_that_matters():
    smallest = find(requests(), lambda request: request.sampling.top_k)
    assert smallest.sampling == Sampling(temperature=1.0, top_k=2)


@pytest.mark.parametrize(
    "features", [{"n": 2}, {"top_p": 0}, {"beams": 2, "seed": 1}, {"grammar": "json", "min_tokens": 1}]
)
def test_features_that_cannot_go_together_are_refused(features):
    with pytest.raises(ValueError, match=r"n above|top_p|beam|grammar"):
        Sampling(**features)


def test_check_has_every_feature():
    cases = run_corpus(EngineCase())
    used = {name for case in cases for request in case.requests for name in request.sampling.features()}
    assert used == {field.name for field in dataclasses.fields(Sampling)}


@pytest.fixture(scope="module")
def planted(pinned_target):
    faults = BENCHMARK["FAULTS"] | BENCHMARK["LATER_FAULTS"]
    with Session(BENCHMARK["SILENT"]["with_faults"](pinned_target, faults), jobs=1) as session:
        yield session


def test_on_real_vllm_each_feature_is_judged(planted):
    trial, violations = planted.examine("config", FEATURES)
    assert (violations, len(trial.outcome.facts["features"])) == ([], len(dataclasses.fields(Sampling)))


@pytest.mark.parametrize(
    ("fault", "features", "words"),
    [
        ("seed-ignored", {"temperature": 2.0, "seed": 1}, "seed is not honoured"),
        ("three-tokens-too-many", {}, "max_tokens is not honoured"),
        ("temperature-only-in-company", {"temperature": 0.1}, "with no other request in the batch"),
        ("top-k-one-less", {"temperature": 2.0, "top_k": 2, "n": 8}, "should keep is never drawn"),
        ("first-stop-string-only", {"stop_string": 1, "decoys": True}, "stop is not honoured"),
        ("max-tokens-ignored", {}, "goes on far past its max_tokens"),
        ("seed-lost-in-company", {"temperature": 2.0, "seed": 1}, "seed is not honoured"),
        ("children-never-end", {"temperature": 1.0, "n": 2}, "no output says that the request has ended"),
        ("one-logprob-too-many", {}, "there are 13 entries for 12 tokens"),
        ("one-prompt-logprob-too-many", {}, "there are 16 entries for 15 tokens"),
        ("prompt-logprobs-start-late", {}, "vLLM and transformers differ"),
    ],
)
def test_a_planted_fault_is_named(planted, fault, features, words):
    served = (Request(4, 12, sampling=Sampling(**features)), Request(3, 14, alphabet=3))
    [violation] = planted.judge("config", FEATURES.replace(requests=served, env={BENCHMARK["SWITCH"]: fault}))
    assert words in violation.message


@pytest.mark.parametrize(
    ("way", "is_ended"),
    [
        ({}, True),
        ({"env": IN_PROCESS.env}, True),  # `vllm serve` always has a socket
        (IN_PROCESS.fields, True),
        ({"env": IN_PROCESS.env} | IN_PROCESS.fields, False),
    ],
)
def test_requests_are_encoded_only_where_vllm_would_send_them_through_a_socket(planted, way, is_ended):
    """On the pinned release, an EOS that only the model's config names acts only once it is decoded."""
    raising = Request(4, 6, sampling=Sampling(logit_bias=100.0))  # the first ordinary tokens
    ending = FEATURES.model_config | {"eos_token_id": [10, 11, 12]}
    case = FEATURES.replace(model_config=ending, requests=(raising,), **way)
    trial, violations = planted.examine("config", case)
    assert trial.outcome.verdict == "accepted"
    assert ["which should end it" in item.message for item in violations] == [True] * (not is_ended)


def test_the_models_own_eos_spells_nothing_in_our_tokenizer():
    made = spelling_tokenizer_files({"vocab_size": 2048, "eos_token_id": 106})["tokenizer.json"]
    assert [word for word, token in made["model"]["vocab"].items() if token == 106] == ["<end106>"]
    assert [item["special"] for item in made["added_tokens"] if item["id"] == 106] == [True]
