"""What `try` takes from a model's folder, from the Hub and from paths in options."""

import json

import pytest

from vllm_harness.cli.try_command import serve_case
from vllm_harness.errors import HarnessError
from vllm_harness.files.models import read_model
from vllm_harness.reports.serve_script import invocation, what_it_lacks
from vllm_harness.strategies import EngineCase
from vllm_harness.strategies.engine.carried import unpacked
from vllm_harness.strategies.engine.profiles import PROFILES

SECRET = "hf_" + "a" * 34
VOCABULARY = json.dumps({"model": {"vocab": {"password": 1, **{f"w{n}": n for n in range(2, 9000)}}}})
FILES = {
    "config.json": json.dumps(PROFILES["dense"]),
    "tokenizer.json": VOCABULARY,
    "tokenizer_config.json": json.dumps({"eos_token": "END", "use_auth_token": "hunter2", "note": SECRET}),
    "chat_template.jinja": "{% set token = messages[0] %}{{ token }}",
    "1_Pooling/config.json": "{}",
    "modeling_own.py": f"token = '{SECRET}'",
    **dict.fromkeys(("model.safetensors", "credentials.json", "notes.txt", ".env"), "hunter2"),
}
CARRIED = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja", "1_Pooling/config.json"}
OUTLINES = {"model.safetensors.outline"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return str(folder)


def test_a_folder_is_carried_without_weights_secrets_or_code(tmp_path):
    case = serve_case([write(tmp_path / "own", FILES)])
    assert set(case.model_files) == CARRIED | OUTLINES
    assert b"hunter2" not in b"".join(map(unpacked, case.model_files.values()))
    assert "hunter2" not in case.key()
    assert SECRET not in case.key()
    assert not case.loads_code()
    replayed = EngineCase.from_json(json.loads(case.key()))
    assert unpacked(replayed.model_files["tokenizer.json"]).decode() == VOCABULARY
    assert replayed.model_files["chat_template.jinja"] == FILES["chat_template.jinja"]
    assert json.loads(replayed.model_files["tokenizer_config.json"])["eos_token"] == "END"


def test_code_is_carried_only_on_trust_and_then_needs_trust_to_replay(tmp_path):
    case = serve_case([write(tmp_path / "own", FILES)], trust=True)
    assert case.model_files["modeling_own.py"] == "token = 'REDACTED'"
    assert case.loads_code() == ("the file modeling_own.py",)


def test_a_reproducer_writes_the_small_files_and_names_the_large(tmp_path):
    case = serve_case([write(tmp_path / "own", FILES)])
    assert "target/own/chat_template.jinja" in invocation(case).files
    assert what_it_lacks(case) == ["these files: target/own/model.safetensors, target/own/tokenizer.json"]


@pytest.mark.parametrize("path", ["../up.json", "/etc/x.json", "a/../../x.json", ".hidden", ""])
def test_a_stored_case_cannot_write_outside_its_folder(path):
    with pytest.raises(ValueError, match="cannot hold the file"):
        EngineCase(model_files={path: "{}"})


def test_a_model_in_mistrals_format_needs_no_config_json(tmp_path):
    case = serve_case([write(tmp_path / "own", {"params.json": "{}", "consolidated-01.safetensors": "1234"})])
    assert set(case.model_files) == {"params.json", "consolidated-01.safetensors.outline"}
    with_dummy_weights = serve_case([str(tmp_path / "own"), "--load-format", "dummy"])
    assert set(with_dummy_weights.model_files) == {"params.json", "consolidated.safetensors"}
    assert "1234" not in case.key()


def test_relative_paths_are_carried_or_made_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "my-eagle", {"config.json": FILES["config.json"]})
    write(tmp_path / "adapter", {"adapter_config.json": "{}", "adapter_model.safetensors": ""})
    write(tmp_path, {"t.jinja": "hi", "k.pem": "hunter2", "s.yaml": "speculative_config: {model: my-eagle}"})
    flags = "--chat-template ./t.jinja --lora-modules a=adapter --ssl-keyfile k.pem --config s.yaml"
    case = serve_case(["dense", *flags.split(), "--served-model-name", "t.jinja"])
    assert case.files[case.options["chat-template"].removeprefix("carried/")] == "hi"
    assert f"{case.options['lora-modules'].removeprefix('a=carried/')}/adapter_config.json" in case.files
    assert f"{case.yaml.split('carried/')[1].strip()}/config.json" in case.files
    assert case.options["ssl-keyfile"] == str(tmp_path / "k.pem")
    assert case.options["served-model-name"] == "t.jinja"
    assert "hunter2" not in case.key()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_keeps_its_encoding_and_loses_its_secrets(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(PROFILES["dense"] | {"api_key": "hunter2"}), encoding)
    carried = unpacked(serve_case([str(tmp_path)]).model_files["config.json"])
    assert (json.detect_encoding(carried), json.loads(carried)["api_key"]) == (encoding, "REDACTED")
    with pytest.raises(HarnessError, match="save it as UTF-8 without a BOM"):
        read_model(str(tmp_path))
