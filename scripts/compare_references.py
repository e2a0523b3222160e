"""Compares every reference with its real operator, on the reference's sample. `nox -s gpu` runs both steps:

vllm-harness exec --device cuda -- python scripts/compare_references.py record FILE
vllm-harness exec --gpu NAME -- python scripts/compare_references.py compare FILE
"""

import argparse
import contextlib
import importlib
import pkgutil
import sys

import torch

from vllm_harness.gpu.references.comparing import disagreement, run_sample
from vllm_harness.gpu.references.registry import REFERENCES
from vllm_harness.inside.vllm_on_gpu import ENTRY_POINTS

LIBRARIES = ("vllm._custom_ops", "vllm.vllm_flash_attn", "vllm._flashmla_C", "vllm.third_party.deep_gemm")


def operator_of(name):
    if "::" in name:
        return pkgutil.resolve_name(f"torch:ops.{name.replace('::', '.')}")
    module, path = ENTRY_POINTS.get(name) or name.split(":")
    function = pkgutil.resolve_name(f"{module}:{path.removesuffix('.__call__')}")
    return function() if path.endswith(".__call__") else function


def results_of(name):
    """Return the sample's results, or why its operator does not run on this GPU."""
    try:
        return run_sample(name, operator_of(name))
    except Exception as error:
        return f"{type(error).__name__}: {' '.join(str(error).split()):.200}"


def record(file, names):
    results = {name: results_of(name) for name in names}
    for name, result in results.items():
        if isinstance(result, str):
            print(f"{name} does not run here: {result}")
    torch.save(results, file)
    print("sm{}{}".format(*torch.cuda.get_device_capability()))
    return 0


def compare(file, names):
    recorded = {name: result for name, result in torch.load(file).items() if name in names}
    ran = {name: result for name, result in recorded.items() if not isinstance(result, str)}
    problems = {}
    for name, real in ran.items():
        ours = results_of(name)
        if problem := ours if isinstance(ours, str) else disagreement(real, ours):
            problems[name] = problem
            print(f"{name}: {problem}")
    print(f"{len(ran) - len(problems)} agree, {len(problems)} differ, {len(recorded) - len(ran)} did not run")
    return 1 if problems or not ran else 0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("step", choices=["record", "compare"])
    parser.add_argument("file")
    parser.add_argument("names", nargs="*", default=list(REFERENCES), help="operators; default: all")
    options = parser.parse_args()
    for library in LIBRARIES:
        with contextlib.suppress(ImportError):
            importlib.import_module(library)
    return (record if options.step == "record" else compare)(options.file, options.names)


if __name__ == "__main__":
    sys.exit(main())
