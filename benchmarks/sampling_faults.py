"""Faults in sampling and stopping that raise nothing. How many do `check` and `try --upto run` catch?

python benchmarks/sampling_faults.py [NAME...]
"""

import runpy
import sys
from pathlib import Path

from vllm_harness import Session, resolve_target
from vllm_harness.commands.exercising import with_requests
from vllm_harness.strategies import EngineCase
from vllm_harness.strategies.engine.requests import have_features
from vllm_harness.strategies.engine.runs import run_corpus
from vllm_harness.targets.target import PINNED_RELEASE

SILENT = runpy.run_path(str(Path(__file__).with_name("silent_faults.py")))
Fault, SWITCH = SILENT["Fault"], SILENT["SWITCH"]
STATES, PENALTIES, BIAS, WORDS = (
    f"v1/worker/gpu/sample/{name}.py" for name in ("states", "penalties", "logit_bias", "bad_words")
)
STOP, TEXT, REQUEST = "v1/core/sched/utils.py", "v1/engine/detokenizer.py", "v1/request.py"
OUTPUTS = "v1/engine/output_processor.py"


def parameter(file, after, name, wrong):
    """`wrong` has {} for the parameter's value."""
    return Fault(file, after, right := f"sampling_params.{name}", wrong.format(right))


def last_twice(name):
    return f"(rows := self.logprobs_processor.{name}) and [*rows, rows[-1]]"


FAULTS = {
    "repetition-ignored": parameter(PENALTIES, "def add_request", "repetition_penalty", "1.0"),
    "repetition-inverted": parameter(PENALTIES, "def add_request", "repetition_penalty", "1 / {}"),
    "frequency-ignored": parameter(PENALTIES, "def add_request", "frequency_penalty", "0.0"),
    "frequency-halved": parameter(PENALTIES, "def add_request", "frequency_penalty", "{} / 2"),
    "presence-ignored": parameter(PENALTIES, "def add_request", "presence_penalty", "0.0"),
    "penalties-count-the-prompt": Fault(
        PENALTIES,
        "all_token_ids.gpu,",
        "self.req_states.prompt_len.gpu",
        "self.req_states.prompt_len.gpu * 0 + 1",
    ),
    "bias-negated": Fault(
        BIAS, "logit_bias.stage_write(", "logit_bias.values()", "[-x for x in logit_bias.values()]"
    ),
    "allowed-ignored": parameter(BIAS, "def add_request", "allowed_token_ids", "None"),
    "min-tokens-ignored": parameter(BIAS, "def add_request", "min_tokens", "0"),
    "min-tokens-one-more": Fault(BIAS, "min_len = ", "prompt_len", "prompt_len + 1"),
    "bad-words-ignored": parameter(WORDS, "def add_request", "bad_words_token_ids", "None"),
    "bad-words-last-token-only": Fault(WORDS, "flattened_tokens.extend(", "bad_word", "bad_word[-1:]"),
    "temperature-greedy": parameter(STATES, "def add_request", "temperature", "{} and 0.01"),
    "temperature-always-one": parameter(STATES, "def add_request", "temperature", "{} and 1.0"),
    "top-k-ignored": parameter(STATES, "def add_request", "top_k", "0"),
    "top-k-one-more": parameter(STATES, "def add_request", "top_k", "{0} and {0} + 1"),
    "top-p-ignored": parameter(STATES, "def add_request", "top_p", "1.0"),
    "min-p-ignored": parameter(STATES, "def add_request", "min_p", "0.0"),
    "seed-ignored": parameter(STATES, "def add_request", "seed", "None"),
    "one-seed-for-all-n": Fault(
        "v1/engine/parallel_sampling.py", "child_sampling_params.seed = ", "seed + index", "seed"
    ),
    "stop-tokens-ignored": parameter(STOP, "def check_stop", "stop_token_ids_set", "()"),
    "eos-ignored": parameter(STOP, "def check_stop", "eos_token_id", "None"),
    "eos-ends-as-length": Fault(
        STOP, "def check_stop", "RequestStatus.FINISHED_STOPPED", "RequestStatus.FINISHED_LENGTH_CAPPED"
    ),
    "three-tokens-too-many": parameter(
        REQUEST, "self.max_tokens = 1", "max_tokens\n", "sampling_params.max_tokens + 3"
    ),
    "stop-string-only-in-one-token": Fault(
        TEXT, "output_text.find(stop_str, ", "1 - new_char_count - stop_string_len", "-new_char_count"
    ),
    "stop-string-left-in": Fault(TEXT, "to the beginning of the stop string.", "best_stop_index", "best_end"),
    "stream-holds-nothing-back": Fault(TEXT, "0 if finished else ", "self.stop_buffer_length", "0"),
    "cumulative-logprob-doubled": Fault(
        "v1/engine/logprobs.py",
        "self.cumulative_logprob += ",
        "sampled_token_logprob",
        "2 * sampled_token_logprob",
    ),
    "beams-forget-their-past": Fault(
        "entrypoints/generate/beam_search/offline.py", "cum_logprob=", "current_beam.cum_logprob", "0"
    ),
    "grammar-not-applied": Fault(
        "v1/worker/gpu/model_runner.py",
        "        if grammar_output is not None and ",
        "logits.shape[0] > 0",
        "False",
    ),
}
# The tests plant these too. They do not count towards the figure.
LATER_FAULTS = {
    "temperature-only-in-company": Fault(
        "v1/worker/gpu/sample/sampler.py", "needs_logits_processing[req_idx] = ", "needs_processing", "False"
    ),
    "top-k-one-less": parameter(STATES, "def add_request", "top_k", "max(0, {} - 1)"),
    "first-stop-string-only": Fault(
        TEXT, "else:\n            self.stop = ", "params.stop", "params.stop[:1]"
    ),
    "max-tokens-ignored": Fault(
        STOP, "or request.num_output_tokens >= ", "request.max_tokens", "max_model_len"
    ),
    "seed-lost-in-company": Fault(STATES, "def any_explicit_seed", "np.any", "np.all"),
    "children-never-end": Fault(
        "v1/engine/parallel_sampling.py", "\n        finished = ", "not self.child_requests", "False"
    ),
    "one-logprob-too-many": Fault(
        OUTPUTS, "\n        logprobs = ", "self.logprobs_processor.logprobs", last_twice("logprobs")
    ),
    "one-prompt-logprob-too-many": Fault(
        OUTPUTS,
        "else:\n            prompt_logprobs = ",
        "self.logprobs_processor.prompt_logprobs",
        last_twice("prompt_logprobs"),
    ),
    "prompt-logprobs-start-late": Fault(
        "v1/engine/logprobs.py", "sampling_params.prompt_logprob_start or ", "0", "1"
    ),
}
COMMANDS = {
    "check": [case for case in run_corpus(EngineCase()) if have_features(case.requests)],
    "try": [with_requests(EngineCase(model="qwen3", upto="run"))],
}


def first_catch(session, cases, name):
    for case in cases:
        if found := session.judge("config", case.replace(env={SWITCH: name})):
            return found[0]
    return None


def main(names):
    with Session(SILENT["with_faults"](resolve_target(PINNED_RELEASE), FAULTS), jobs=1) as session:
        for command, cases in COMMANDS.items():
            assert not (alarm := first_catch(session, cases, "none")), alarm
            caught = 0
            for name in names:
                caught += bool(found := first_catch(session, cases, name))
                print(f"{command}, {name}: {found.message if found else 'MISSED'}", flush=True)
            print(f"{command} catches {caught} of {len(names)}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:] or list(FAULTS))
