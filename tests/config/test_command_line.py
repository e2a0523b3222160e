import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_harness.cli.try_command import serve_case
from vllm_harness.errors import HarnessError
from vllm_harness.strategies.command_line import from_words, to_words

names = st.from_regex(r"[a-m]{2,5}(-[a-m]{2,5})?", fullmatch=True)
scalars = st.booleans() | st.integers(-5, 5000) | st.sampled_from(["fp8", "a b", "-x", "32k", 0.5])
flat_options = st.dictionaries(names, scalars | st.lists(st.integers(0, 9), min_size=2), max_size=4)
json_options = st.dictionaries(names.map("zz-config.{}".format), scalars | st.none(), max_size=3)


@given(flat_options, json_options)
def test_options_survive_being_written_and_read(flat, nested):
    assert from_words(to_words(flat | nested)) == (flat | nested, [])


@pytest.mark.parametrize(
    ("words", "options"),
    [
        (["-tp", "2", "--max_model_len=8k"], {"tensor-parallel-size": 2, "max-model-len": "8k"}),
        (["--no-enable-prefix-caching"], {"enable-prefix-caching": False}),
        (["-cc.cudagraph_mode=NONE"], {"compilation-config.cudagraph_mode": "NONE"}),
        (["--speculative-config", '{"method": "mtp"}'], {"speculative-config.method": "mtp"}),
        (["--max-model-len", "-1", "--seed", "007"], {"max-model-len": -1, "seed": "007"}),
    ],
)
def test_spellings_of_an_option_meet(words, options):
    assert from_words(words) == (options, [])


@pytest.mark.parametrize(
    "words",
    [
        ["-O3"],
        ["--seed", "1", "--seed", "2"],
        ["--a-config.sizes+", "1,2"],
        ["--a-config.size", "8k"],
        ["--a-config", '{"x": 1}', "--a-config.y", "2"],
    ],
)
def test_what_a_table_would_change_is_passed_on_untouched(words):
    options, leftover = from_words(words)
    assert to_words(options) + leftover == words


def test_a_case_holds_the_files_that_its_command_names(tmp_path):
    for name in ("target", "my-eagle3"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(f'{{"name": "{name}"}}')
    case = serve_case([str(tmp_path / "target"), "--speculative-config.model", str(tmp_path / "my-eagle3")])
    assert (case.target_json, case.draft_json) == ({"name": "target"}, {"name": "my-eagle3"})
    assert case.draft == "my-eagle3", "vLLM guesses the method from this name"


@pytest.mark.parametrize(
    ("words", "fields", "cause"),
    [
        ([], {}, "the model is missing"),
        (["no such model"], {}, "not a folder with a config.json"),
        (["dense"], {"gpu": "H1000"}, "unknown GPU 'H1000'; did you mean 'H100'"),
        (["dense"], {"env": ["NAME"]}, "NAME=VALUE"),
    ],
)
def test_bad_input_names_its_cause(words, fields, cause):
    with pytest.raises(HarnessError, match=cause):
        serve_case(words, **fields)


@pytest.mark.parametrize(("typed", "name"), [("l40s", "L40S"), ("sm89", "L40S"), ("SM_120", "RTXPRO6000")])
def test_gpus_go_by_name_or_architecture(typed, name):
    assert serve_case(["dense"], gpu=typed).gpu == name
