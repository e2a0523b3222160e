"""Makes one-token changes to an overlay of vLLM's kernels, and counts those that `check` catches."""

import argparse
import collections
import random
import sys

from catches import add_catches_option, note_catch
from mutation import mutants_of

from vllm_harness.files.known import KnownList, built_in_list, read_known
from vllm_harness.records.report import Report
from vllm_harness.runner.search import Search
from vllm_harness.runner.session import Session
from vllm_harness.strategies.kernel.builder import build_case
from vllm_harness.strategies.kernel.specs import KERNELS
from vllm_harness.targets.overlay import edited_target
from vllm_harness.targets.resolve import resolve_target

GOAL = 0.9
HANG_SECONDS = 20  # a mutant that hangs does so on most cases; no sound case takes half of this
# By file, the kernels whose cases can reach it. The rest of `check` is left out, which can only miss more.
REACHED_BY = {
    "triton_unified_attention.py": ("unified",),
    "triton_attention_helpers.py": ("unified", "unified_diffkv"),
    "triton_unified_attention_diffkv.py": ("unified_diffkv",),
    "triton_decode_attention.py": ("decode", "mla_decode", "mla_verify"),
    "triton_prefill_attention.py": ("prefill",),
    "prefix_prefill.py": ("prefix_prefill", "chunked_prefill"),
    "chunked_prefill_paged_decode.py": ("chunked_prefill",),
    "triton_merge_attn_states.py": ("merge",),
    "triton_reshape_and_cache_flash.py": ("cache_write", "TRITON_ATTN"),
}


def sample(sources, count, seed):
    """As many of each kind as of any other."""
    by_kind = collections.defaultdict(list)
    for file, source in sources.items():
        for mutant in mutants_of(file, source):
            by_kind[mutant.kind].append(mutant)
    choose = random.Random(seed)
    return [mutant for kind in by_kind.values() for mutant in choose.sample(kind, -(-count // len(by_kind)))]


def first_new_finding(mutated, original, cases, known):
    """As `check` would report it, known list and all; a case that fails unmutated is no evidence."""
    report = Report("check", mutated.target.to_json())
    search = Search(mutated, "kernels", report, known=KnownList(tuple(known)))
    search.suite.SHRINK_STEPS = 0
    for case in cases:
        if (sightings := search.run([case])) and not original.judge("kernels", case):
            search.replay_known()
            search.triage.process(sightings)
            if report.new_findings:
                return report.new_findings[0], case
    return None


def first_difference(mutated, original, cases):
    """A case that the mutant gets wrong and the original gets right."""
    return next(
        (case for case in cases if mutated.judge("kernels", case) and not original.judge("kernels", case)),
        None,
    )


def judge(mutant, source, original, search_cases, catches):
    kernels = REACHED_BY[mutant.file.rpartition("/")[2]]
    known = [
        entry
        for entry in read_known(built_in_list()).finding
        if getattr(entry.case, "kernel", None) in kernels
    ]
    corpus = [case for case in original.suite("kernels").check_cases() if case.kernel in kernels]
    random.Random(0).shuffle(corpus)  # so that each kernel's turn comes soon
    with Session(edited_target(original.target, {mutant.file: mutant.apply(source)}), jobs=1) as mutated:
        mutated.suite("kernels").timeout = lambda case: HANG_SECONDS
        if found := first_new_finding(mutated, original, corpus, known):
            note_catch(catches, mutant, "kernels", found[1])
            return "caught", found[0].kind
        choose = random.Random(1).choice
        others = (build_case(KERNELS[choose(kernels)], choose) for _ in range(search_cases))
        if case := first_difference(mutated, original, others):
            return "MISSED", case.describe()
    return "no change seen", f"in {len(corpus) + search_cases} cases"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm")
    parser.add_argument("--count", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--search", type=int, default=200, help="further cases for a mutant that survives")
    add_catches_option(parser)
    options = parser.parse_args()
    target = resolve_target(options.vllm)
    files = (f"vllm/v1/attention/ops/{name}" for name in REACHED_BY)
    sources = {file: (target.package.parent / file).read_text() for file in files}
    results = collections.defaultdict(list)
    with Session(target, jobs=1) as original:
        for mutant in sample(sources, options.count, options.seed):
            verdict, detail = judge(mutant, sources[mutant.file], original, options.search, options.catches)
            results[verdict].append(f"{mutant.describe(sources[mutant.file])} ({detail})")
            print(f"{verdict}: {results[verdict][-1]}", flush=True)
    print(
        "\nSurvivors:",
        *(f"{verdict}: {line}" for verdict in ("MISSED", "no change seen") for line in results[verdict]),
        sep="\n  ",
    )
    caught, changed = len(results["caught"]), len(results["caught"]) + len(results["MISSED"])
    total = sum(map(len, results.values()))
    print(f"check caught {caught} of the {changed} mutants that change behaviour, out of {total}")
    return 0 if caught >= GOAL * changed else 1


if __name__ == "__main__":
    sys.exit(main())
