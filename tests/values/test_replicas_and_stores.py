"""Data-parallel ranks, moving experts and KV in files: each is really used, and a fault in it shows."""

import runpy
from pathlib import Path

import pytest

from vllm_harness import Session
from vllm_harness.commands.exercising import not_exercised, with_exercises
from vllm_harness.strategies import EngineCase
from vllm_harness.strategies.engine.factors import DP, EP, PP, TP, Change
from vllm_harness.strategies.engine.runs import (
    BALANCING,
    EAGER,
    EXPERTS_OVER_REPLICAS,
    HALF,
    OFFLOADING,
    OFFLOADING_TO_FILES,
    SMALL_BLOCKS,
    run_case,
)

FAULTS = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/silent_faults.py"))
NO_DUMMY_BATCH = FAULTS["Fault"](
    "v1/engine/core.py", "# Execute a dummy pass", "not self.model_executor.is_sleeping", "False"
)
REPLICAS = run_case(EngineCase(), "moe", HALF, EXPERTS_OVER_REPLICAS, BALANCING)
FILES = with_exercises(run_case(EngineCase(), "dense", HALF, EAGER, SMALL_BLOCKS, OFFLOADING_TO_FILES))


@pytest.fixture(scope="module")
def planted(pinned_target):
    faults = FAULTS["FAULTS"] | {"no-dummy-batch": NO_DUMMY_BATCH}
    with Session(FAULTS["with_faults"](pinned_target, faults), jobs=1) as session:
        yield session


def with_fault(case, name):
    return case.replace(env={FAULTS["SWITCH"]: name})


@pytest.mark.parametrize(
    ("case", "events"),
    [
        (REPLICAS, ["an idle data-parallel rank", "several data-parallel ranks at work", "move-experts"]),
        (FILES, ["loads from the KV connector's files"]),
    ],
    ids=["replicas", "files"],
)
def test_without_a_fault_each_option_is_used_and_nothing_is_found(planted, case, events):
    trial, violations = planted.examine("config", case)
    assert (trial.outcome.verdict, violations) == ("accepted", [])
    assert [event for event in events if event not in str(trial.outcome.facts["traffic"])] == []
    assert not_exercised(case, trial.outcome.facts) == []


@pytest.mark.parametrize(
    ("fault", "case", "words"),
    [
        ("replicas-swap-their-tokens", REPLICAS, "vLLM and transformers differ"),
        ("experts-stay-behind", REPLICAS, "changes after move-experts"),
        ("files-load-into-one-block", FILES, "changes after reset-connector"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_silent_fault_is_wrong_output(planted, fault, case, words):
    [violation] = planted.judge("config", with_fault(case, fault))
    assert (violation.severity, words in violation.message) == ("wrong-output", True)


@pytest.mark.parametrize("upto", ["serve", "run"])
def test_an_idle_rank_that_stays_out_is_a_deadlock(planted, upto):
    outcome = planted.run(with_fault(REPLICAS.replace(upto=upto), "no-dummy-batch"))
    assert (outcome.verdict, outcome.error.exception) == ("crashed", "Deadlock")
    assert outcome.error.file.startswith("vllm/")


def test_serving_has_a_step_in_which_the_ranks_batches_differ(planted):
    """vLLM's 38999: one fp8 scale for a whole batch is gathered as if each token had its own."""
    case = EngineCase(model="moe", options={DP: 4, "quantization": "fp8"}, upto="serve")
    assert "all_gatherv" in planted.run(case).error.function


def test_what_only_the_offline_front_end_refuses_is_no_refusal(planted):
    case = EngineCase(model="moe", options={DP: 2, "enable-lora": True}, upto="serve")
    assert planted.run(case).verdict == "unsupported"


def test_a_gpu_with_nvlink_is_not_refused_for_want_of_it(pinned):
    outcome = pinned.run(EngineCase(model="moe", options={DP: 2, EP: True}, gpu="B200"))
    assert (outcome.verdict, "needs nvcc" in outcome.message) == ("unsupported", True)


@pytest.mark.parametrize(
    ("connector", "extra"),
    [
        ("ExampleConnector", lambda folder: {"shared_storage_path": folder}),
        (
            "SimpleCPUOffloadConnector",
            lambda folder: {
                "cpu_bytes_to_use": 1 << 23,
                "kv_offload_backend": "disk",
                "disk_capacity_bytes": 1 << 23,
                "disk_path": f"{folder}/kv",
            },
        ),
    ],
)
def test_a_connector_stores_and_loads_but_not_in_the_users_folder(planted, tmp_path, connector, extra):
    settings = {
        "kv_connector": connector,
        "kv_role": "kv_both",
        "kv_connector_extra_config": extra(str(tmp_path)),
    }
    options = Change({f"kv-transfer-config.{name}": value for name, value in settings.items()})
    trial, violations = planted.examine(
        "config", with_exercises(run_case(EngineCase(), "dense", HALF, EAGER, SMALL_BLOCKS, options))
    )
    assert (violations, trial.outcome.facts["traffic"]["loads from the KV connector"]) == ([], 1)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("ranks", "upto"), [(TP, "serve"), (PP, "run")])
def test_a_connector_hears_from_every_rank(planted, ranks, upto):
    case = with_exercises(
        run_case(EngineCase(), "dense", EAGER, SMALL_BLOCKS, OFFLOADING, Change({ranks: 2}))
    )
    trial, violations = planted.examine("config", case.replace(upto=upto))
    assert (violations, not_exercised(case, trial.outcome.facts)) == ([], [])
