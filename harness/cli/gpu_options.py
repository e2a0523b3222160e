"""The options that choose a simulated GPU."""

from __future__ import annotations

from collections.abc import Callable

import click

from vllm_harness.errors import HarnessError
from vllm_harness.strategies.gpus import DEFAULT_GPU, GPUS, find_gpu, parse_memory

Command = Callable[..., int]


def _name(_context: click.Context, _option: click.Parameter, text: str) -> str:
    try:
        return find_gpu(text).name
    except ValueError as error:
        raise HarnessError(str(error)) from None


def _memory(_context: click.Context, _option: click.Parameter, text: str | None) -> int:
    try:
        return 0 if text is None else parse_memory(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def gpu_options(*, usual_count: int) -> Callable[[Command], Command]:
    """Add --gpu, --gpu-memory and --gpus. The command gets the GPU's own name, and the memory in MiB."""
    names = f"{', '.join(GPUS)}, or sm89 and the like."
    options = (
        click.option("--gpu", default=DEFAULT_GPU, show_default=True, callback=_name, help=names),
        click.option(
            "--gpu-memory",
            metavar="SIZE",
            callback=_memory,
            help="In place of that GPU's own, such as 40GiB.",
        ),
        click.option(
            "--gpus", type=click.IntRange(1), default=usual_count, show_default=True, help="GPUs in the node."
        ),
    )

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate
