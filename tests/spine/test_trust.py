"""Someone else's file runs no code without `--trust`, and no report holds a secret."""

import json
import shlex
from pathlib import Path

import pytest
import tomli_w

from vllm_harness.cli.try_command import serve_case
from vllm_harness.files.findings import write_finding
from vllm_harness.records.finding import Finding
from vllm_harness.reports.formats import RENDERERS
from vllm_harness.runner.campaign.corpus import Entry
from vllm_harness.runner.campaign.folder import Campaign
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.strategies.speculative.case import RunCase

from .toy.suite import ToySuite, case

ID = "crash-0123-01234567"
SECRET = "s3cr3tvalue"
LOADS_CODE = case(**{"worker-cls": "theirs.Worker"})


@pytest.mark.parametrize(
    "fields",
    [
        {"options": {"trust-remote-code": True}},
        {"options": {"trust_remote": True}},
        {"options": {"worker-c": "theirs.Worker"}},
        {"options": {"distributed-executor-backend": "theirs.Executor"}},
        {"options": {"logits-processors": ["theirs"]}},
        {"options": {"kv-transfer-config.kv_connector_module_path": "theirs"}},
        {"options": {"kv-transfer-config": {"kv_connector_module_path": "theirs"}}},
        {"options": {"kv-transfer-config": '{"kv_connector_module_path": "theirs"}'}},
        {"options": {"served-model-name": ["a", "--trust-remote-code"]}},
        {"options": {"config": "theirs"}},
        {"defaults": {"trust-remote-code": True}},
        {"arguments": ("--trust-remote-code",)},
        {"yaml": "trust-remote-code: true"},
        {"env": {"LD_PRELOAD": "theirs"}},
        {"env": {"PYTHONPATH": "theirs"}},
        {"env": {"VLLM_PLUGINS": "theirs"}},
        {"env": {"VLLM_NCCL_SO_PATH": "theirs"}},
        {"env": {"VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}},
        {"model_config": {"auto_map": {"AutoConfig": "theirs.Config"}}},
        {"plugins": ("theirs",)},
    ],
    ids=str,
)
def test_each_way_of_loading_code_is_seen(fields):
    assert EngineCase(**fields).loads_code()


def test_other_types_of_case_name_their_code_too():
    assert KernelCase("theirs:kernel").loads_code() == ("theirs:kernel",)
    assert RunCase(plugins=("theirs",), options={"worker-cls": "a.B"}).loads_code() == (
        "theirs",
        "--worker-cls",
    )


def test_ordinary_options_need_no_trust():
    options = {"dtype": "half", "gpu-memory-utilization": 0.5, "trust-remote-code": False}
    assert not EngineCase(options=options, draft="small", env={"VLLM_USE_V2_MODEL_RUNNER": "1"}).loads_code()


def as_finding():
    write_finding(Path("theirs.json"), Finding(ID, "crash", "config", "", "", False, LOADS_CODE), {})
    return ["replay", "theirs.json"]


def as_known_list():
    entry = {"id": ID, "suite": "config", "reason": "why", "case": LOADS_CODE.to_json()}
    Path("theirs.toml").write_text(tomli_w.dumps({"format": 1, "finding": [entry]}))
    return ["check", "--only", "config", "--known", "theirs.toml"]


def as_sighting():
    Campaign(Path("theirs")).add_sighting("config", LOADS_CODE)
    return ["fuzz", "config", "--out", "theirs"]


def as_campaign_finding():
    write_finding(
        Path(f"theirs/findings/{ID}.json"), Finding(ID, "crash", "config", "", "", False, LOADS_CODE), {}
    )
    return ["fuzz", "config", "--out", "theirs"]


@pytest.fixture
def common(toy, monkeypatch):
    monkeypatch.setattr(ToySuite, "fixed", [case()])
    monkeypatch.setattr(ToySuite, "rounds", 1)
    return ["--vllm", toy.name, "--known", "none"]


@pytest.mark.parametrize("hand_over", [as_finding, as_known_list, as_sighting, as_campaign_finding])
def test_a_file_that_loads_code_runs_only_with_trust(cli, common, log, hand_over):
    arguments = [*hand_over(), *common]
    assert "would load code (--worker-cls); pass --trust" in cli(*arguments).failure
    assert not log()
    assert cli(*arguments, "--trust").status == 0
    assert log()[0][1] == LOADS_CODE.options


def test_a_corpus_case_that_loads_code_is_passed_over(cli, common, log):
    entries = [Entry(LOADS_CODE, ("a",), 0), Entry(case(size=5), ("b",), 0)]
    Campaign(Path("theirs")).write_corpus("config", entries)
    assert cli("fuzz", "config", "--out", "theirs", *common).status == 0
    assert [options for _, options in log()] == [{"size": 5}, {}]


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (f"--hf-token {SECRET}", ""),
        (f"--hf_token={SECRET}", ""),
        (f"--hf-tok {SECRET}", ""),
        (f"--api-key one {SECRET}", ""),
        (f"--api-key {SECRET} --api-key={SECRET}", ""),
        (
            f"""--model-loader-extra-config '{{"tensorizer": {{"s3_secret_access_key": "{SECRET}"}}}}'""",
            "",
        ),
        (f"""--additional-config '{{"password": "{SECRET}"}}' --additional-config '{{}}'""", ""),
        (f"--otlp-traces-endpoint grpc://me:{SECRET}@localhost", ""),
        (f"--served-model-name hf_{SECRET * 3}", ""),
        ("--config serve.yaml", ""),
        ("", f"HF_TOKEN={SECRET}"),
        ("", f"VLLM_API_KEY={SECRET}"),
        ("", f"GITHUB_TOKEN={SECRET}"),
    ],
)
def test_a_secret_never_enters_a_case(tmp_path, monkeypatch, flags, env):
    monkeypatch.chdir(tmp_path)
    Path("serve.yaml").write_text(f"# was {SECRET}\napi-key:\n- {SECRET}\nhf_token: {SECRET}\n")
    key = serve_case(["dense", *shlex.split(flags)], env.split()).key()
    assert SECRET not in key
    assert "REDACTED" in key


def test_what_only_resembles_a_secret_is_kept():
    fields = {
        "options": {
            "hf-token": True,
            "max-num-batched-tokens": 8,
            "tokenizer": "x",
            "hf-overrides.eos_token": "y",
        },
        "env": {"VLLM_BYTES_PER_TOKEN": "16", "TOKENIZERS_PARALLELISM": "true"},
    }
    assert EngineCase(**fields).to_json() == {"type": "engine", **fields}


def test_no_output_of_a_run_holds_a_secret_or_the_environment(cli, common, monkeypatch, toy_cache):
    monkeypatch.setenv("MY_OWN_VARIABLE", SECRET)
    stored = {
        "type": "engine",
        "options": {"slot": "aa", "hf-token": SECRET},
        "env": {"VLLM_API_KEY": SECRET},
    }
    finding = {"id": ID, "kind": "crash", "suite": "config", "summary": "", "where": "", "known": False}
    Path("old.json").write_text(json.dumps({"format": 1, "findings": [finding | {"case": stored}]}))
    result = cli("replay", "old.json", *common, *(f"--{name}=out.{name}" for name in RENDERERS))
    written = [*Path().glob("out.*"), *(toy_cache / "findings").glob("*.json"), Path("log")]
    assert result.status == 1
    assert SECRET not in result.out + result.err + "".join(path.read_text() for path in written)
