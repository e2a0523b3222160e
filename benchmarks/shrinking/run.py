"""Hypothesis's shrinker, `target()` and example database, against what the search uses in their place.

With no argument, bugs are the predicates of triggers.py. With `real`, they are those of vLLM's releases.
"""

import contextlib
import functools
import json
import sys
from statistics import median

import hypothesis
from hypothesis import Phase
from hypothesis.database import InMemoryExampleDatabase
from triggers import TRIGGERS

from vllm_harness import Session, resolve_target
from vllm_harness.runner.shrinking import shrink
from vllm_harness.strategies import engine_cases, kernel_cases
from vllm_harness.strategies.case import Case
from vllm_harness.strategies.engine.option_space import Option, OptionSpace
from vllm_harness.suites.registry import suite_class


def size(case):
    """Values in its JSON, which leaves out defaults. A stage and a run's models are the same for all."""

    def values(node):
        items = node.values() if isinstance(node, dict) else node if isinstance(node, list) else None
        return 1 if items is None else max(1, sum(map(values, items)))

    ignored = ("type", "kernel", "upto", *(("model", "draft") if case.TYPE == "run" else ()))
    return values({key: value for key, value in case.to_json().items() if key not in ignored})


class Calls:
    """A case is run once, however often a shrinker asks."""

    def __init__(self, fails):
        self.fails, self.results = fails, {}

    def __call__(self, case):
        if case.key() not in self.results:
            self.results[case.key()] = case, self.fails(case)
        return self.results[case.key()][1]

    def from_first_failure(self):
        tried = list(self.results.values())
        return tried[next((at for at, (_, failed) in enumerate(tried) if failed), len(tried)) :]


def explore(strategy, fails, seed, phases, examples=20_000, database=None):
    """The last failing case, which is the one that Hypothesis would report."""
    failing = [None]

    @hypothesis.settings(
        max_examples=examples,
        phases=phases,
        database=database,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategy)
    def test(case):
        if fails(case):
            failing.append(case)
            raise AssertionError

    with contextlib.suppress(AssertionError):
        (test if database else hypothesis.seed(seed)(test))()  # a seed turns the database off
    return failing[-1]


def shrink_both_ways(strategy, fails, seed):
    theirs, ours = Calls(fails), Calls(fails)
    smallest = explore(strategy, theirs, seed, [Phase.generate, Phase.shrink])
    (first, _), *tried = theirs.from_first_failure()
    shrunk = shrink(first, ours, suite_class(first.SUITE).SHRINK_STEPS)
    return size(first), len(tried), size(smallest), len(ours.results), size(shrunk)


def compare_shrinkers(bugs, seeds):
    print("| Bug | First size | Hypothesis: calls | size | Ours: calls | size |\n|---|---|---|---|---|---|")
    for name, (strategy, fails) in bugs.items():
        rows = [shrink_both_ways(strategy, fails, seed) for seed in seeds]
        print(f"| {name} |", *(f"{median(column):g} |" for column in zip(*rows, strict=True)), flush=True)


def compare_databases(tries=20):
    """Whether a stored failure comes back once the target has gained an option."""
    options = [Option(f"option-{number}", values=(1, 2)) for number in range(30)]
    before, after = (engine_cases(space=OptionSpace(options=tuple(some))) for some in (options[1:], options))
    same = grown = 0
    for option in options[1 : tries + 1]:

        def fails(case, name=option.name):
            return case.options.get(name) == 2

        run = functools.partial(explore, fails=fails, seed=None, database=InMemoryExampleDatabase())
        run(before, phases=[Phase.generate, Phase.shrink])
        same += bool(run(before, phases=[Phase.reuse]))
        grown += bool(run(after, phases=[Phase.reuse]))
    print(f"Of {tries} failures the database gives back {same}, and {grown} once there is one more option")


def on_real_vllm():
    with Session(resolve_target("0.30.0"), jobs=1) as session:
        examine = functools.cache(lambda key: session.examine("kernels", Case.from_json(json.loads(key))))

        def is_nan(case):
            """Other defects of that release give NaN too, from NaN in the cache."""
            found = any(" is nan " in item.message for item in examine(case.key())[1])
            return found and {"softcap", "extreme_scores"} <= case.features()

        def steered(case):
            facts = examine(case.key())[0].outcome.facts
            if facts.get("error") and facts["allowance"]:
                hypothesis.target(facts["error"] / facts["allowance"])
            return is_nan(case)

        strategy = kernel_cases("unified")
        compare_shrinkers({"56579 on 0.30.0": (strategy, is_nan)}, seeds=range(3))
        for name, fails in (("without target()", is_nan), ("with target()", steered)):
            counts = []
            for seed in range(3):
                found = explore(strategy, calls := Calls(fails), seed, [Phase.generate, Phase.target], 100)
                counts.append(len(calls.results) if found else "not in 100")
            print(f"Cases until 56579 shows, {name}: {counts}", flush=True)
    with Session(resolve_target("0.26.0"), jobs=1) as session:

        def is_assert(case):
            error = session.run(case).error
            return bool(error and error.statement == "assert" and "parallel_config" in error.function)

        strategy = engine_cases(gpus=["H100"], upto="config")
        compare_shrinkers({"49777 on 0.26.0": (strategy, is_assert)}, seeds=range(3))


if __name__ == "__main__":
    if sys.argv[1:] == ["real"]:
        on_real_vllm()
    else:
        compare_shrinkers(TRIGGERS, seeds=range(5))
        compare_databases()
