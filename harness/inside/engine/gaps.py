"""Errors that come from what the simulation lacks, and so say nothing about vLLM."""

from __future__ import annotations

import re
import traceback
from pathlib import Path

from vllm_harness.gpu.cuda.status import NO_STAND_IN_TEXT
from vllm_harness.gpu.errors import KernelFailure, is_passing_on
from vllm_harness.inside.engine.values.weights import is_about_the_checkpoint
from vllm_harness.inside.errors import Observed, chain_of, vllm_path
from vllm_harness.inside.imports import is_missing_optional, library_at_fault
from vllm_harness.records.outcome import Outcome
from vllm_harness.strategies.engine.case import EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.models.parts import missing_parts
from vllm_harness.strategies.models.sizes import has_towers

_NEEDS_TOKENIZER = "the case needs the model's tokenizer or processor"
_NEEDS_REMOTE_CODE = "the case needs the model's own code"
_OFFLINE_FRONT_END = "vllm/v1/engine/llm_engine.py"
_TOKENIZING = r"/tokenization_\w+\.py|vllm/tokenizers/"
_PROCESSING = (
    r"vllm/multimodal/|/processors?(/|\.py)|processing_\w+\.py|Process(ingInfo|or)\.|DummyInputs"
    r"|:.*(multimodal|mrope_input|mm_encoder)"
)
_GAPS = {
    "a call to CUDA has no stand-in": rf"{NO_STAND_IN_TEXT}|NVMLError|CUDA_ERROR_NOT_SUPPORTED",
    _NEEDS_TOKENIZER: (
        r"[Tt]okenizer.* `?skip_tokenizer_init=True"
        r"|[Cc]an't load (image |video )?(tokenizer|processor|feature)"
    ),
    "the case needs files from the Hub": r"OfflineMode|LocalEntryNotFound|offline mode|Invalid repository ID",
    "start-up needs shared memory that the API server makes": r"^FileNotFoundError: .*: '/[\w-]+'$",
    "the target's environment cannot load the model's class": r"failed to be inspected",
}


def gap_in_simulation(error: BaseException, outcome: Outcome, case: EngineCase) -> str | None:
    """The cause, if the error or one that led to it is a gap."""
    if isinstance(error, Observed | KernelFailure):
        return None
    if stand_in := _failed_stand_in(error):
        return f"the stand-in {stand_in} cannot serve this case"
    if is_about_the_checkpoint(error) and case.model not in PROFILES and case.SUITE != "models":
        return f"vLLM does not load the checkpoint that transformers writes for it: {outcome.message:.200}"
    if outcome.verdict == "refused" and outcome.error and outcome.error.file == _OFFLINE_FRONT_END:
        return (
            f"requests go through LLMEngine, which refuses what `vllm serve` may take: {outcome.message:.200}"
        )
    if _lacks_remote_code(error, case):
        return _NEEDS_REMOTE_CODE
    if _is_about_the_vocabulary(outcome) and (case.model in PROFILES or "tokenizer" in missing_parts(case)):
        return _NEEDS_TOKENIZER
    if _may_come_from_made_up_parts(error, case):
        return _NEEDS_TOKENIZER
    if outcome.verdict == "crashed" and (library := library_at_fault(error) or _missing_choice(case)):
        return f"the target's environment cannot import {library}"
    for link in chain_of(error):
        text = f"{type(link).__name__}: {link}"
        if cause := next((cause for cause, pattern in _GAPS.items() if re.search(pattern, text)), None):
            return cause
    return None


def _lacks_remote_code(error: BaseException, case: EngineCase) -> bool:
    asked = re.compile(
        r"(does not appear to have a file named|Could not locate the|No such file.*) \S+\.py\b"
    )
    has_code = any(name.endswith(".py") for name in case.model_files)
    return not has_code and any(asked.search(str(link)) for link in chain_of(error))


def _may_come_from_made_up_parts(error: BaseException, case: EngineCase) -> bool:
    """A made-up processor may feed a tower otherwise than the real one. The models suite judges its own."""
    if case.model in PROFILES or case.SUITE == "models" or not missing_parts(case):
        return False
    near = _TOKENIZING + (f"|{_PROCESSING}" if has_towers(case.target_json) else "")
    frames = (frame for link in chain_of(error) for frame, _ in traceback.walk_tb(link.__traceback__))
    return any(re.search(near, f"{frame.f_code.co_filename}:{frame.f_code.co_qualname}") for frame in frames)


def _missing_choice(case: EngineCase) -> str | None:
    """An option may choose a library by its name, as --model-impl does."""
    words = (value for value in case.options.values() if isinstance(value, str) and value.islower())
    return next(filter(is_missing_optional, words), None)


def _failed_stand_in(error: BaseException) -> str | None:
    """A function of ours that vLLM called, and in whose own calls the error arose."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        code = frame.f_code
        if vllm_path(code.co_filename):
            break
        if Path(code.co_filename).is_relative_to(Path(__file__).parents[2]):
            return None if is_passing_on(code) else code.co_name
    return None


def _is_about_the_vocabulary(outcome: Outcome) -> bool:
    """Reasoning and tool parsers look for their model's special tokens, which our tokenizer lacks."""
    file = outcome.error.file if outcome.error else ""
    in_parser = file.startswith(("vllm/reasoning/", "vllm/parser/", "vllm/tool_parsers/", "vllm/tokenizers/"))
    return in_parser and not re.search(r"not found\. Available|Unknown", outcome.message)
