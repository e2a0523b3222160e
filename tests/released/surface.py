"""The names that the manual shows, one promise a line. Run by a release, this writes its surface.txt."""

import dataclasses
import inspect
import pkgutil
import typing
from types import SimpleNamespace

import click

from vllm_harness.cli.main import cli
from vllm_harness.files import settings
from vllm_harness.pytest_plugin import hooks

NAMES = {
    "": "HarnessError Outcome Session Session.close Session.judge Session.run Trial Violation resolve_target "
    "rule",
    ".strategies": "DistributionCase EngineCase KernelCase OperatorCase RunCase Trace VerifyCase "
    "distribution_cases engine_cases kernel_cases operator_cases run_cases traces verify_cases",
    ".strategies.kernel_case": "Request",
    ".strategies.kernel_strategies": "kernel_cases",  # as examples/custom_kernel.py had it
    ".strategies.run_case": "Request",
    ".strategies.sampler_case": "DistributionCase DraftRow VerifyCase",
    ".kernels.api": "Batch.scratch attention_kernel check_kernel",
    ".kernels.interpreter": "OutOfBounds install self_test",
    ".reports.kernel_script": "kernel_script",
}


def callables():
    for module, names in NAMES.items():
        for name in names.split():
            found = pkgutil.resolve_name(label := f"vllm_harness{module}:{name}")
            if isinstance(found, type) and issubclass(found, Exception):
                yield f"{label} is an exception"
            else:
                yield from arguments(label, found)


def arguments(label, function):
    parameters = inspect.signature(function).parameters.values()
    hints = typing.get_type_hints(function) if dataclasses.is_dataclass(function) else {}
    yield f"{label} requires ({', '.join(item.name for item in parameters if item.default is item.empty)})"
    for position, item in enumerate(parameters):
        is_by_name = item.kind is item.KEYWORD_ONLY or (position > 1 and item.default is not item.empty)
        place = "" if is_by_name else f" at {position}"
        default = f"={item.default!r}" if isinstance(item.default, str | int | float | None) else ""
        yield f"{label} takes {item.name}{default}{place}"
        if typing.get_origin(hint := hints.get(item.name)) is typing.Literal:
            yield from (f"{label} takes {item.name} of {value}" for value in typing.get_args(hint))


def commands(label="vllm-harness", command=cli):
    operands = [item for item in command.params if isinstance(item, click.Argument)]
    yield f"{label} has operands {[item.nargs for item in operands]}"
    for item in (item for item in command.params if item not in operands):
        sort = "is a switch" if item.is_flag else "repeats" if item.multiple else "takes a value"
        for flag in item.opts:
            yield f"{label} {flag} {sort}"
            yield from (f"{label} {flag} {choice}" for choice in getattr(item.type, "choices", ()))
    if isinstance(command, click.Group):
        context = click.Context(command)
        for name in command.list_commands(context):
            yield from commands(f"{label} {name}", command.get_command(context, name))


def plugin():
    added = []
    group = SimpleNamespace(addoption=lambda flag, **options: added.append((flag, options)))
    hooks.pytest_addoption(SimpleNamespace(getgroup=lambda *_: group))
    for flag, options in added:
        yield f"pytest {flag} {options.get('action', 'store')}"
        yield from (f"pytest {flag} {choice}" for choice in options.get("choices", ()))
    yield from (f"pytest fixture {name}" for name in vars(hooks) if name.startswith("vllm_"))


def surface():
    keys = (f"[tool.vllm-harness] {field.name}" for field in dataclasses.fields(settings._Settings))
    return [*callables(), *commands(), *plugin(), *keys]


if __name__ == "__main__":
    print(*surface(), sep="\n")
