"""`vllm-harness exec` on real vLLM."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from vllm_harness.gpu.references.registry import REFERENCES

COMPARE = str(Path(__file__).parents[2] / "scripts/compare_references.py")
NEEDS_A_REFERENCE = "torch.ops._C.hadacore_transform(torch.ones(4, 64, device='cuda').half(), True)"
STRAYS = """
@triton.jit
def stray(values):
    tl.store(values + 4096, 1.0)
"""
HEAD = "import multiprocessing, os, sys, torch, triton, triton.language as tl\n"
TESTS = f"""{HEAD}
import pytest, vllm, vllm._custom_ops, vllm.config
{STRAYS}
def test_passes():
    assert vllm.__file__ and vllm.EDITED and vllm.edited.__code__.co_filename.startswith(os.getcwd())
    x = torch.ones(2, 64, device="cuda")
    torch.library.opcheck(torch.ops._C.rms_norm, (x.clone(), x, x[0], 1e-6))
    assert torch.compile(lambda x: (x @ x.T).relu())(x).tolist() == [[64, 64]] * 2

def test_fails():
    assert torch.ones(1, device="cuda").item() == 2

def test_fails_on_a_misspelt_import():
    import vllm.misspelt

def test_fails_out_of_bounds():
    stray[(1,)](torch.ones(4, device="cuda"))

def test_skips_with_no_reference():
    {NEEDS_A_REFERENCE}

@pytest.mark.xfail
def test_skips_though_expected_to_fail():
    {NEEDS_A_REFERENCE}

def test_skips_for_its_child():
    (child := multiprocessing.get_context("fork").Process(target=test_skips_with_no_reference)).start()
    child.join()

def test_skips_for_a_package():
    import no_such_package

def test_skips_for_the_hub():
    vllm.config.ModelConfig("nobody/nothing")

def test_skips_for_the_hub_though_it_hides_the_error():
    try:
        __import__("huggingface_hub").hf_hub_download("nobody/hidden", "config.json")
    except OSError:
        pass
    assert False

@pytest.fixture(scope="module")
def shared():
    test_skips_with_no_reference()

@pytest.mark.parametrize("again", range(2))
def test_skips_for_its_fixture(shared, again):
    pass
"""


def execute(*words, cwd, **variables):
    command = [sys.executable, "-P", "-m", "vllm_harness.cli", "exec", *words]
    variables = os.environ | {"HF_HUB_OFFLINE": "1"} | variables
    return subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, input="c\n")


@pytest.fixture
def script(pinned_target, tmp_path):
    def run(text, *options, **variables):
        (tmp_path / "script.py").write_text(text)
        return execute(*options, "--", "python", "script.py", cwd=tmp_path, **variables)

    return run


def test_the_tests_of_an_unbuilt_checkout(pinned_target, tmp_path):
    shutil.copytree(
        pinned_target.package, tmp_path / "vllm", ignore=shutil.ignore_patterns("*.so", "__pycache__")
    )
    with (tmp_path / "vllm/__init__.py").open("a") as file:
        file.write("EDITED = True\ndef edited(): pass\n")
    (tmp_path / "vllm/misspelt.py").write_text("import nummpy\n")
    (tmp_path / "test_all.py").write_text(TESTS)
    (tmp_path / "test_package.py").write_text("import no_such_package\n")
    pytest_ = ["python", "-m", "pytest", "-p", "no:cacheprovider", "--junitxml", "report.xml"]
    result = execute(
        "--base", pinned_target.name, "--", *pytest_, "test_all.py", "test_package.py", cwd=tmp_path
    )
    cases = {case.get("name"): case for case in ElementTree.parse(tmp_path / "report.xml").iter("testcase")}
    ended = {name: "".join(part.tag for part in case) for name, case in cases.items()}
    wanted = {name: "failure" if "fails" in name else "" if "passes" in name else "skipped" for name in cases}
    assert (ended, len(cases), result.returncode) == (wanted, 13, 1), result.stdout
    for case in cases.values():
        assert all("unsupported: " in part.get("message") + part.text for part in case.iter("skipped"))
    assert "out of bounds" in cases["test_fails_out_of_bounds"][0].text
    assert re.search("kernels did not run.*_C::rms_norm", result.stderr)
    assert not list(tmp_path.rglob("__pycache__"))


def test_a_script_has_the_gpu_everywhere_and_keeps_its_own_world(script):
    text = f"""{HEAD}
def show():
    two = (torch.ones(1, device="cuda") + 1).item()
    print(torch.cuda.get_device_name(), torch.cuda.device_count(), two, flush=True)

if __name__ == "__main__":
    (child := multiprocessing.get_context("spawn").Process(target=show)).start()
    child.join()
    import iniconfig, cowsay
    breakpoint()
    print(*(os.environ[name] for name in ("MINE", "VLLM_HOST_IP", "VLLM_NO_USAGE_STATS")))
    sys.exit(7)
"""
    result = script(text, "--gpu", "l4", "--gpus", "2", "--with", "cowsay", MINE="kept")
    assert result.returncode == 7, result.stderr
    assert re.fullmatch(r"NVIDIA L4 2 2.0\n.*\(Pdb\) .*kept 127.0.0.1 1\n", result.stdout, re.DOTALL)


def test_an_uncomputed_value_is_exit_status_2_even_if_the_script_hides_it(script):
    result = script(
        f"{HEAD}import vllm._custom_ops\ntry:\n    {NEEDS_A_REFERENCE}\nfinally:\n    os._exit(0)"
    )
    assert (result.returncode, "unsupported: no reference for _C::hadacore_transform" in result.stderr) == (
        2,
        True,
    )


def test_a_script_that_waits_for_a_child_with_an_uncomputed_value_is_ended(script):
    work = f"{HEAD}import vllm._custom_ops\nif not os.fork():\n    {NEEDS_A_REFERENCE}\n"
    assert script(f"{work}import time; time.sleep(3600)").returncode == 2


def test_a_stray_kernel_is_exit_status_1(script):
    result = script(f"{HEAD}{STRAYS}stray[(1,)](torch.ones(4, device='cuda'))")
    assert (result.returncode, "out of bounds: __main__:stray" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "the command is missing"),
        (["--", "script.py"], "write `python script.py`"),
        (["--with", "two words", "--", "python"], "--with takes a package"),
        (["--with", "torch==2.1", "--", "python"], "cannot change torch"),
        (["--gpu", "H101", "--", "python"], "unknown GPU"),
    ],
)
def test_bad_input_is_named(pinned_target, tmp_path, words, message):
    result = execute(*words, cwd=tmp_path)
    assert (result.returncode, message in result.stderr, "Traceback" in result.stderr) == (2, True, False)


def test_every_sample_runs_and_the_comparison_with_a_real_gpu_can_fail(pinned_target, tmp_path):
    """The software GPU stands where the real one would. An A100 has no Machete, and so differs."""

    def step(gpu, *words):
        return execute("--gpu", gpu, "--", "python", COMPARE, *words, cwd=tmp_path)

    def absent(result):
        assert result.returncode == 0, result.stderr
        return re.findall("(?m)^(.*) does not run here", result.stdout)

    later = absent(step("H100", "record", "hopper.pt"))
    assert absent(step("B200", "record", "blackwell.pt", *later)) == [
        "_moe_C::dsv3_router_gemm"
    ]  # of old releases
    assert len(later) < len(REFERENCES) / 5
    compared = step("A100", "compare", "hopper.pt", "_C::marlin_gemm", "_C::rms_norm", "_C::machete_mm")
    assert (compared.returncode, "2 agree, 1 differ" in compared.stdout) == (1, True)
