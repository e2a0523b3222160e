"""`vllm-harness exec`."""

from __future__ import annotations

from pathlib import Path

import click

from vllm_harness.cli.gpu_options import gpu_options
from vllm_harness.cli.shared import Shared, shared_options
from vllm_harness.commands.executing import parse_packages, run_exec
from vllm_harness.errors import HarnessError
from vllm_harness.reports.text import printable
from vllm_harness.strategies.gpus import GPUS
from vllm_harness.targets.resolve import resolve_target

_MOST_NAMED = 8


def _say(line: str) -> None:
    click.echo(f"vllm-harness: {printable(line)}", err=True)


@click.command("exec", context_settings={"allow_interspersed_args": False})
@gpu_options(usual_count=1)
@click.option("--with", "packages", metavar="PACKAGE", multiple=True, help="Also provide this package.")
@shared_options("vllm", "base", "device", reports=False)
@click.argument("words", metavar="-- COMMAND", nargs=-1, type=click.UNPROCESSED)
def command(
    shared: Shared, gpu: str, gpu_memory: int, gpus: int, packages: tuple[str, ...], words: tuple[str, ...]
) -> int:
    """Run `python`, `pytest` or `vllm` here, in the target's environment, on the software GPU.

    In a vLLM checkout, the target is that checkout unless --vllm names another. The exit status is the
    command's own; or 1 if a kernel went out of bounds; or 2 if a value could not be computed.
    """
    if not words:
        raise HarnessError("the command is missing; write: vllm-harness exec -- pytest tests/...")
    wanted, is_real = parse_packages(packages), shared.device == "cuda"
    here = Path.cwd()
    checkouts = (str(folder) for folder in (here, *here.parents) if _is_a_checkout(folder))
    target = resolve_target(shared.vllm or next(checkouts, None), shared.base, _say)
    _say(f"{target.describe()}, on {'the real GPU' if is_real else f'a software {gpu}'}")
    model = None if is_real else GPUS[gpu]
    execution = run_exec(target, words, model, memory_mib=gpu_memory, count=gpus, packages=wanted, say=_say)
    if replaced := execution.texts("replaced"):
        more = f" and {len(replaced) - _MOST_NAMED} more" if len(replaced) > _MOST_NAMED else ""
        _say(
            "these compiled CUDA kernels did not run. Their Python and host code did, and our references "
            f"computed their results: {', '.join(sorted(replaced)[:_MOST_NAMED])}{more}"
        )
    for fault in execution.texts("fault")[:_MOST_NAMED]:
        _say(f"a kernel went out of bounds: {fault}")
    for reason in execution.texts("unsupported"):
        _say(f"unsupported: {reason}")
    return execution.exit_status


def _is_a_checkout(folder: Path) -> bool:
    return (folder / "vllm" / "__init__.py").is_file() and folder.name != "site-packages"
