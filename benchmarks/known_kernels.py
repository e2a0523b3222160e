"""Plants a wrong result in each kernel that has a known finding. None may be excused as that finding.

python benchmarks/known_kernels.py
"""

import sys

from vllm_harness import Session, resolve_target
from vllm_harness.files.known import built_in_list, read_known
from vllm_harness.runner.matching import Matcher
from vllm_harness.strategies.kernel.case import KernelCase
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.target import PINNED_RELEASE

CASES_A_KERNEL = 6
WINDOWED = "SLIDING_WINDOW > 0"
# By kernel: its file, the expression that is scaled, and when it is if the fault is to lie beside the known.
PLANTS = {
    "unified": ("triton_unified_attention.py", "acc / L[:, None]", WINDOWED),
    "unified_diffkv": ("triton_unified_attention_diffkv.py", "acc / L[:, None]", "USE_SINKS"),
    "decode": ("triton_decode_attention.py", "result = acc / e_sum", "o.dtype.element_ty != tl.float32"),
    "prefill": ("triton_prefill_attention.py", "acc / l_i[:, None]", "SLIDING_WINDOW_Q > 0"),
    "prefix_prefill": ("prefix_prefill.py", "acc / (l_i[:, None] + 1e-10)", WINDOWED),
    "chunked_prefill": ("chunked_prefill_paged_decode.py", "acc / (L[:, None] + 1e-10)", WINDOWED),
    "cp_correction": ("dcp.py", "output * factor", "N_ROUNDED > 2"),
}


def planted(target, *, always):
    texts = {}
    for name, expression, condition in PLANTS.values():
        text = (target.package.parent / (file := f"vllm/v1/attention/ops/{name}")).read_text()
        if text.count(expression) != 1:
            raise SystemExit(f"{file} does not hold {expression!r} exactly once")
        texts[file] = text.replace(expression, f"{expression} * (1.5 if {always or condition} else 1.0)")
    return edited_target(target, texts)


def nearest_cases(session, kernel, known):
    """Those of `check` with most of what its known findings need, and so the likeliest to be excused."""
    needs = [entry.case.features() for entry in known if entry.case.kernel == kernel]
    cases = [case for case in session.suite("kernels").check_cases() if case.kernel == kernel]
    cases.sort(key=lambda case: -max(len(need & case.features()) / len(need) for need in needs))
    return (case for case in cases if not case.compiled and not session.judge("kernels", case))


def main():
    known = [entry for entry in read_known(built_in_list()).finding if isinstance(entry.case, KernelCase)]
    if lacking := {entry.case.kernel for entry in known} - PLANTS.keys():
        raise SystemExit(f"add a plant for {', '.join(sorted(lacking))}")
    target, failures = resolve_target(PINNED_RELEASE), 0
    with Session(target, jobs=1) as sound:
        cases = {
            kernel: [
                case
                for _, case in zip(range(CASES_A_KERNEL), nearest_cases(sound, kernel, known), strict=False)
            ]
            for kernel in PLANTS
        }
    for always in (True, False):
        with Session(planted(target, always=always), jobs=1) as session:
            matcher = Matcher(session, "kernels", known)
            for kernel, own in cases.items():
                seen = [(case, violation) for case in own for violation in session.judge("kernels", case)]
                excuses = [entry.id for pair in seen if (entry := matcher.excuse(*pair))]
                when = "always" if always else f"if {PLANTS[kernel][2]}"
                print(
                    f"{kernel}, wrong {when}: {len(seen)} cases fail, {len(excuses)} excused",
                    *excuses,
                    flush=True,
                )
                failures += bool(excuses or not seen)
    print(f"{2 * len(PLANTS) - failures} of {2 * len(PLANTS)} planted faults are reported as new")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
