"""Errors that come from what the simulation lacks, and so say nothing about vLLM."""

from __future__ import annotations

import re
import traceback
from pathlib import Path

from vllm_harness.inside.engine.device_queries import NO_VIRTUAL_MEMORY
from vllm_harness.inside.errors import vllm_path
from vllm_harness.records.outcome import Outcome

_NEEDS_TOKENIZER = "the case needs the model's tokenizer or processor"
_GAPS = {
    "start-up calls the CUDA driver": (
        r"CUDA (error|driver|Error)|cudaError|CUDA_ERROR|NVIDIA driver|No CUDA GPUs"
        r"|NVMLError|NCCL error|libcuda"
    ),
    "start-up builds a CUDA extension": r"[Nn]inja|\bnvcc\b|CUDA_HOME|cuda_home|CUDA toolkit",
    _NEEDS_TOKENIZER: (
        r"[Tt]okenizer.* `?skip_tokenizer_init=True"
        r"|[Cc]an't load (image |video )?(tokenizer|processor|feature)"
    ),
    "the case needs files from the Hub": r"OfflineMode|LocalEntryNotFound|offline mode|Invalid repository ID",
    "start-up uses a part of CUDA that has no stand-in": (
        r"'(_Stream|_Event|_Driver|_HostMemoryRegistry|types\.SimpleNamespace)' object"
    ),
    "start-up needs shared memory that the API server makes": r"^FileNotFoundError: .*: '/[\w-]+'$",
    "start-up needs the result of a CUDA kernel": r"with arguments from the '(CPU|Meta)' backend",
    NO_VIRTUAL_MEMORY: NO_VIRTUAL_MEMORY,
    "the target's environment cannot load the model's class": r"failed to be inspected",
}


def gap_in_simulation(error: BaseException, outcome: Outcome) -> str | None:
    """The cause, if the error or one that led to it is a gap."""
    if stand_in := _failed_stand_in(error):
        return f"the stand-in {stand_in} cannot serve this case"
    if _is_about_the_vocabulary(outcome):
        return _NEEDS_TOKENIZER
    link: BaseException | None = error
    for _ in range(10):
        if link is None:
            break
        text = f"{type(link).__name__}: {link}"
        if cause := next((cause for cause, pattern in _GAPS.items() if re.search(pattern, text)), None):
            return cause
        if isinstance(link, ImportError) and outcome.verdict == "crashed" and not _is_vllms_own(link):
            return f"the target's environment cannot import {(link.name or 'a library').partition('.')[0]}"
        if outcome.verdict == "crashed" and (library := _library_being_imported(link)):
            return f"the target's environment cannot import {library}"
        link = link.__cause__ or link.__context__
    return None


def _library_being_imported(error: BaseException) -> str | None:
    """A library that fails while it loads, with no code of vLLM's in between, is broken by itself."""
    library = None
    for frame, _ in traceback.walk_tb(error.__traceback__):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "vllm":
            library = None
        elif frame.f_code.co_name == "<module>" and "site-packages" in frame.f_code.co_filename:
            library = library or package
    return library


def _failed_stand_in(error: BaseException) -> str | None:
    """A function of ours that vLLM called, and in whose own calls the error arose."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        code = frame.f_code
        if vllm_path(code.co_filename):
            break
        if Path(code.co_filename).parent == Path(__file__).parent and not code.co_name.startswith("__torch_"):
            return code.co_name
    return None


def _is_vllms_own(error: ImportError) -> bool:
    """A broken import between vLLM's Python modules is a crash; a missing library is the environment's."""
    name = error.name or ""
    return name.startswith("vllm.") and not re.search(r"\._|third_party", name)


def _is_about_the_vocabulary(outcome: Outcome) -> bool:
    """Reasoning and tool parsers look for their model's special tokens, which our tokenizer lacks."""
    file = outcome.error.file if outcome.error else ""
    in_parser = file.startswith(("vllm/reasoning/", "vllm/parser/", "vllm/tool_parsers/", "vllm/tokenizers/"))
    return in_parser and not re.search(r"not found\. Available|Unknown", outcome.message)
