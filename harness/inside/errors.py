"""From an exception to a verdict: did vLLM refuse on purpose, crash, or meet a gap in the simulation?"""

from __future__ import annotations

import dis
import errno
import functools
import importlib.util
import inspect
import os
import re
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FunctionType, TracebackType

from vllm_harness.errors import HarnessError
from vllm_harness.gpu.errors import KernelFailure, Unsupported, is_passing_on
from vllm_harness.inside import borrowed
from vllm_harness.inside.network import NetworkRefused
from vllm_harness.inside.stand_in_errors import failed_stand_in
from vllm_harness.inside.statements import expression_at, guard_at, without_values
from vllm_harness.records.outcome import KERNEL_FAILURE, RUNNING_STAGES, ErrorSite, Outcome, Verdict

STAGE_FILE = Path("stage")  # in the worker's scratch folder; read if the child dies

PLUGIN_ROOTS: dict[str, str] = {}  # each loaded plugin's file or package folder, and its last part

_OWN_FOLDER = str(Path(__file__).parents[1])
# Never a way to tell users about their input, even when a library raises one by hand.
_INTERNAL_ERRORS = (ArithmeticError, AttributeError, LookupError, NameError, RecursionError, StopIteration)
_VALIDATION = (
    "vllm/config/",
    "vllm/engine/arg",
    "vllm/entrypoints/",
    "vllm/platforms/",
    "vllm/transformer",
)
_OF_THE_INSIDES = re.compile(
    r"duplicate|already|unexpected|unreachable|internal|invariant|inconsisten|mismatch|corrupt|sync|\bbug\b"
    r"|never|is none|not (been|initiali|set\b)|\w\.\d+\.\w|\b_[a-z]|torch\.Size|0x[0-9a-f]",
    re.IGNORECASE,
)
_FOR_USERS = re.compile(
    r"support|compatib|requir|availab|allow|implement|install|recogni|\b(must|needs?|should|can ?not|only"
    r"|please|invalid|unknown|not valid|not found|enable\w*|disable\w*|exceeds?|divi\w+|larger|smaller"
    r"|than|enough|at (least|most))\b|(?<!\w)--[a-z]|VLLM_[A-Z]",
    re.IGNORECASE,
)
_OUT_OF_MEMORY = ("can't allocate memory", "Cannot allocate memory", "std::bad_alloc")


class Observed(Exception):
    """A failure of vLLM's that the harness sees, and whose place no traceback would show."""

    def __init__(self, site: ErrorSite, message: str) -> None:
        self.site, self.message = site, message

    def __str__(self) -> str:
        return self.message


class Stalled(Observed):
    def __init__(self, scheduling: FunctionType, condition: str) -> None:
        file = vllm_path(scheduling.__code__.co_filename) or ""
        site = ErrorSite("Stall", file, scheduling.__qualname__, template="stall", expression=condition)
        super().__init__(
            site, f"the engine stalls: a request is admitted, and never ends, held by `{condition}`"
        )


class Runaway(Observed):
    def __init__(self, updating: FunctionType) -> None:
        file = vllm_path(updating.__code__.co_filename) or ""
        site = ErrorSite("Runaway", file, updating.__qualname__, template="runaway")
        super().__init__(site, "a request goes on far past its max_tokens")


class Deadlock(Observed):
    """Made on a rank while it waits in a collective. Its place is the call of vLLM's that led there."""

    def __init__(self) -> None:
        calls = [
            (file, frame.f_code.co_qualname, line)
            for frame, line in traceback.walk_stack(inspect.currentframe())
            if (file := vllm_path(frame.f_code.co_filename)) and not file.startswith("vllm/distributed/")
        ]
        file, function, line = next(iter(calls), ("", "", 0))
        stack = "".join(traceback.format_stack())[-6000:]
        super().__init__(
            ErrorSite("Deadlock", file, function, line, template="deadlock", traceback=stack),
            "the ranks deadlock: one waits in a collective that another never joins",
        )


def enter_stage(stage: str) -> None:
    """Record the stage where the parent can find it after a segfault or a hang."""
    descriptor = os.open(STAGE_FILE, os.O_WRONLY | os.O_CREAT)
    os.write(descriptor, stage.ljust(16).encode())  # overwritten in place: truncating costs a tenth of a case
    os.close(descriptor)


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, HarnessError) else f"{type(error).__name__}: {text}".removesuffix(": ")


@functools.cache
def vllm_folder() -> str | None:
    spec = importlib.util.find_spec("vllm")
    return str(Path(spec.origin).parent) if spec and spec.origin else None


def vllm_path(file: str) -> str | None:
    """ "vllm/config/vllm.py" for a file of the target, the like for one of a plugin, else None."""
    folder = vllm_folder()
    for root, name in ((folder, "vllm"), *PLUGIN_ROOTS.items()):
        if root and (file == root or file.startswith(root + "/")):
            return name + file[len(root) :]
    return None


def place_of_class(kind: type) -> str:
    """A finding's `where`."""
    return f"{vllm_path(inspect.getfile(kind)) or kind.__module__}:{kind.__name__}"


def outcome_of(error: BaseException, stage: str) -> Outcome:
    """Raises HarnessError for trouble with the machine, which is no verdict on a case."""
    error = _unwrap_validation(error)
    if cause := simulation_gap(error):
        return Outcome("unsupported", stage, cause, ErrorSite(type(error).__name__, traceback=_trace(error)))
    for link in chain_of(error):
        if isinstance(link, Observed):
            return Outcome("crashed", stage, link.message, link.site)
        if isinstance(link, KernelFailure):
            cause = ": ".join(filter(None, (link.cause, without_values(link.compiler_said))))
            kernel = ErrorSite(KERNEL_FAILURE, link.file, link.kernel, template=cause)
            return Outcome("crashed", stage, link.message, kernel)
    frames = list(_frames(error))
    name, text = type(error).__name__, str(error).strip()
    site = next((frame for frame in reversed(frames) if vllm_path(_file(frame))), None)
    if site is None or _is_ours(frames[-1]):
        cause = f"the harness failed: {without_values(one_line(error))}"
        return Outcome("unsupported", stage, cause, ErrorSite(name, traceback=_trace(error)))

    raised_by_hand = _is_raise(frames[-1])
    guard = guard_at(_file(site), site.tb_lineno) if site is frames[-1] and raised_by_hand else None
    if guard:
        on_purpose = bool(text) and (stage == "config" or speaks_to_user(vllm_path(_file(site)) or "", error))
    else:  # raised by an operation, or by a library on vLLM's behalf
        on_purpose = _is_validation(error) or (
            raised_by_hand
            and bool(text)
            and not isinstance(error, (*_INTERNAL_ERRORS, TypeError, AssertionError))
        )
    on_purpose &= stage not in RUNNING_STAGES
    verdict: Verdict = "refused" if on_purpose else "crashed"
    wording = "{}" if isinstance(error, KeyError) else without_values(text)  # a KeyError's text is all value
    template = guard.template if guard and guard.template else f"{name}: {wording}"
    where = ErrorSite(
        exception=name,
        file=vllm_path(_file(site)) or "",
        function=site.tb_frame.f_code.co_qualname.replace(".<locals>", ""),
        line=guard.line if guard else site.tb_lineno,
        statement=guard.statement if guard else "other",
        template=template,
        traceback="" if on_purpose else _trace(error),
        expression="" if on_purpose or (guard and guard.template) else _expression(site),
    )
    if on_purpose:
        return Outcome(verdict, stage, _validation_message(error) if _is_validation(error) else text, where)
    return Outcome(verdict, stage, f"{name}: {text or (guard.template if guard else '')}".rstrip(": "), where)


def speaks_to_user(file: str, error: BaseException) -> bool:
    """Validation does. Elsewhere a message must state a limit or name a setting, or it guards an invariant.

    A ValueError is how Python refuses input, so one in plain words, with nothing of the insides, counts too.
    """
    message = str(error)
    if not file.startswith("vllm/") or file.startswith(_VALIDATION) or _FOR_USERS.search(message):
        return True
    return isinstance(error, ValueError) and not _OF_THE_INSIDES.search(message)


def raised_first(error: BaseException) -> list[tuple[str, int]]:
    """The guards of vLLM whose errors were caught and turned into this one."""
    sites: list[tuple[str, int]] = []
    for link in chain_of(error)[1:]:
        *_, last = None, *_frames(_unwrap_validation(link))
        if last and (file := vllm_path(_file(last))) and (guard := guard_at(_file(last), last.tb_lineno)):
            sites.append((file, guard.line))
    return sites


def _is_validation(error: BaseException) -> bool:
    return type(error).__module__.startswith("pydantic_core") and hasattr(error, "errors")


def _validation_message(error: BaseException) -> str:
    problems = error.errors()  # type: ignore[attr-defined]
    return "; ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in problems)


def _unwrap_validation(error: BaseException) -> BaseException:
    """pydantic wraps a validator's ValueError or failed assert, and keeps the original."""
    if _is_validation(error):
        for problem in error.errors():  # type: ignore[attr-defined]
            inner = problem.get("ctx", {}).get("error")
            if isinstance(inner, BaseException) and inner.__traceback__:
                return _unwrap_validation(inner)
    return error


def chain_of(error: BaseException) -> list[BaseException]:
    """The error, and those that led to it."""
    chain = [error]
    while (link := chain[-1].__cause__ or chain[-1].__context__) is not None and link not in chain:
        chain.append(link)
    return chain


def simulation_gap(error: BaseException) -> str | None:
    for link in chain_of(error):
        if isinstance(link, HarnessError):
            raise link
        if isinstance(link, OSError) and link.errno in (errno.ENOSPC, errno.EDQUOT):
            raise HarnessError("the disk is full; free some space, or move VLLM_HARNESS_CACHE")
        if isinstance(link, Unsupported):
            return str(link)
        if cause := failed_stand_in(link) or borrowed.misfit(link):
            return cause
        if isinstance(link, NetworkRefused):
            return "the case needs the network"
        if isinstance(link, MemoryError) or any(words in str(link) for words in _OUT_OF_MEMORY):
            return "the case needs more memory than this machine has"
    return None


def _frames(error: BaseException) -> Iterator[TracebackType]:
    frame = error.__traceback__
    while frame:
        yield frame
        frame = frame.tb_next


def _file(frame: TracebackType) -> str:
    return frame.tb_frame.f_code.co_filename


def _is_ours(frame: TracebackType) -> bool:
    return _file(frame).startswith(_OWN_FOLDER + "/") and not is_passing_on(frame.tb_frame.f_code)


def _is_raise(frame: TracebackType) -> bool:
    """False for an error met while the message of a `raise` was being formatted."""
    return dis.opname[frame.tb_frame.f_code.co_code[frame.tb_lasti]] in ("RAISE_VARARGS", "RERAISE")


def _expression(frame: TracebackType) -> str:
    line, end_line, column, end_column = list(frame.tb_frame.f_code.co_positions())[frame.tb_lasti // 2]
    return expression_at(_file(frame), (line or 0, column or 0), (end_line or 0, end_column or 0))


def _trace(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))[-6000:]
