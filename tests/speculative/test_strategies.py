import hypothesis
import pytest
from hypothesis import strategies as st

from vllm_harness.runner.shrinking import shrink
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.draw import draw_examples
from vllm_harness.strategies.plain import DataError
from vllm_harness.strategies.speculative import strategies as search
from vllm_harness.strategies.speculative.case import DRAFT_LENGTH, METHOD, Request, RunCase
from vllm_harness.strategies.speculative.corpus import CACHED
from vllm_harness.strategies.speculative.dispatch import crossed_cases, dispatch_cases
from vllm_harness.strategies.speculative.method_setups import MethodSetup
from vllm_harness.strategies.speculative.tiny_models import TARGET, resized_for

EAGLE = MethodSetup("eagle", "eagle")
RUNS = search.engine_options().flatmap(lambda options: search.scenarios(options=options)).map(EAGLE.run_case)
MODES = ["standard", "block"]


@hypothesis.settings(max_examples=40)
@hypothesis.given(
    RUNS | search.crowds() | search.verify_cases(modes=MODES) | search.distribution_cases(modes=MODES)
)
def test_a_case_survives_json_and_stops_shrinking(case):
    assert Case.from_json(case.to_json()) == case
    assert not list(shrink(case, lambda _: True, steps=1000).simpler())


@pytest.fixture(scope="module")
def runs():
    return draw_examples(RUNS, count=200, seed=0)


def pairs(case):
    return [(first, second) for first in case.requests for second in case.requests if first is not second]


@pytest.mark.parametrize(
    "edge",
    [
        lambda case: any(request.prompt == 16 for request in case.requests),
        lambda case: any(
            request.prompt + 1 == case.options.get("max-model-len") for request in case.requests
        ),
        lambda case: any(a.shared == 16 <= b.shared and min(a.prompt, b.prompt) > 16 for a, b in pairs(case)),
        lambda case: any(a.arrival > b.arrival for a, b in pairs(case)),
        lambda case: any(r.prompt > case.options.get("max-num-batched-tokens", 256) for r in case.requests),
        lambda case: "num-gpu-blocks-override" in case.options and "async-scheduling" in case.options,
        lambda case: any(request.script and request.stop_at for request in case.requests),
        lambda case: (
            2 * len(case.requests) >= case.options.get("num-gpu-blocks-override", 64)
            and all(
                r.prompt + case.options[DRAFT_LENGTH] < 16 < r.prompt + r.max_tokens for r in case.requests
            )
        ),
    ],
    ids=[
        "block edge",
        "limit",
        "parting",
        "late arrival",
        "chunks",
        "async, few blocks",
        "stop",
        "preemption",
    ],
)
def test_the_search_reaches(runs, edge):
    assert any(map(edge, runs))


def test_a_run_shrinks_to_what_it_needs():
    def fails(case):
        return "enable-prefix-caching" in case.options and any(r.prompt >= 16 for r in case.requests)

    shrunk = shrink(EAGLE.run_case(CACHED), fails, steps=100)
    assert shrunk.requests == (Request(prompt=16),)
    assert shrunk.options == {METHOD: "eagle", DRAFT_LENGTH: 1, "enable-prefix-caching": True}


@hypothesis.given(st.integers(0, 1000))
def test_prompts_part_exactly_where_their_shared_text_ends(seed):
    case = RunCase((Request(prompt=20, shared=20), Request(prompt=20, shared=16)), seed=seed)
    (_, whole), (_, partial) = case.prompts(vocab=2, longest=30)
    assert whole[:16] == partial[:16]
    assert whole[16] != partial[16]


def test_check_gives_a_method_every_value_that_the_search_can():
    def values(cases):
        return {(name, value) for case in cases for name, value in case.options.items()}

    searched = draw_examples(dispatch_cases(EAGLE), count=150, seed=0)
    assert values(crossed_cases(EAGLE)) == values(searched)


def test_a_full_size_draft_is_resized_and_keeps_its_settings():
    published = {
        "hidden_size": 4096,
        "num_hidden_layers": 5,
        "layer_types": ["sliding_attention"] * 5,
        "eos_token_id": [151643, 2],
        "dflash_config": {"mask_token_id": 151669, "target_layer_ids": [1, 9, 17], "causal": True},
    }
    draft = resized_for(TARGET, published)
    assert (draft["hidden_size"], draft["vocab_size"], draft["num_hidden_layers"]) == (32, 61, 2)
    assert (draft["layer_types"], draft["eos_token_id"]) == (["sliding_attention"] * 2, [60, 2])
    assert draft["dflash_config"] == {"mask_token_id": 60, "target_layer_ids": [0, 1], "causal": True}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ({"type": "run", "requests": [{"prompt": 0}]}, "must be positive"),
        ({"type": "run", "requests": [{"temperature": 1, "script": [1]}]}, "only a greedy request"),
        ({"type": "verify", "rows": []}, "at least one row"),
        ({"type": "distribution", "target": [1, 1]}, "equally many weights"),
        ({"type": "distribution", "draft": [0, 0, 0]}, "all zero"),
    ],
)
def test_a_bad_case_is_refused_with_its_cause(data, words):
    with pytest.raises(DataError, match=words):
        Case.from_json(data)
