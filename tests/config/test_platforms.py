"""A user's own platform and model, loaded with --plugin."""

from vllm_harness.strategies import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES

PLATFORM = """
def register():
    return "my_platform.device.MyPlatform"
"""
DEVICE = """
from vllm.platforms.cuda import CudaPlatform


class MyPlatform(CudaPlatform):
    @classmethod
    def check_and_update_config(cls, vllm_config):
        super().check_and_update_config(vllm_config)
        assert vllm_config.parallel_config.tensor_parallel_size == 1, "my device works alone"
"""
MODEL = """
from vllm import ModelRegistry
from vllm.model_executor.models.llama import LlamaForCausalLM


class MyModel(LlamaForCausalLM):
    pass


def register():
    ModelRegistry.register_model("MyModel", MyModel)
"""


def test_plugins_bring_a_platform_and_a_model(pinned, tmp_path, monkeypatch):
    (tmp_path / "my_platform").mkdir()
    for name, text in {
        "my_platform/__init__.py": PLATFORM,
        "my_platform/device.py": DEVICE,
        "my_model.py": MODEL,
    }.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    case = EngineCase(
        model="mine",
        model_config=PROFILES["dense"] | {"architectures": ["MyModel"]},
        plugins=("my_platform", "my_model.py"),
    )
    assert pinned.run(case).verdict == "accepted"

    refused = pinned.run(case.with_options({"tensor-parallel-size": 2}))
    assert (refused.verdict, refused.message) == ("refused", "my device works alone")
    assert refused.error.where == "my_platform/device.py:MyPlatform.check_and_update_config"
    assert [item.kind for item in pinned.judge("config", case.with_options({"tensor-parallel-size": 2}))] == [
        "assert-guard"
    ]
    assert not list(tmp_path.rglob("__pycache__"))
