"""`vllm-harness try`."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import yaml

from vllm_harness.cli.shared import Shared, shared_options
from vllm_harness.commands.trying import run_try
from vllm_harness.errors import HarnessError
from vllm_harness.files.models import read_model
from vllm_harness.files.reading import read_yaml
from vllm_harness.reports.verdict import verdict_lines
from vllm_harness.strategies.command_line import from_words, pasted_command
from vllm_harness.strategies.credentials import redacted
from vllm_harness.strategies.engine.case import DEFAULT_GPUS, DRAFT_OPTION, STAGES, EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.gpus import DEFAULT_GPU, GPUS


def serve_case(words: Sequence[str], env: Sequence[str] = (), **fields: Any) -> EngineCase:
    """The case for what follows `vllm serve`. It holds the files that it names, and so replays alone."""
    try:
        assignments, words = pasted_command(words)
    except ValueError as error:
        raise HarnessError(f"the command cannot be split into words: {error}") from None
    env = [*assignments, *env]
    model, flags = (words[0], words[1:]) if words and not words[0].startswith("-") else (None, words)
    options, arguments = from_words(flags)
    in_file = {}
    if "config" in options:
        in_file = read_yaml(Path(str(options.pop("config"))))
        # Written out again, so that neither its secrets nor its comments reach a report.
        fields["yaml"] = yaml.safe_dump(redacted(in_file), sort_keys=False)
    model = model or options.pop("model", None) or in_file.get("model")
    if not model:
        raise HarnessError("the model is missing; write: vllm-harness try -- MODEL [vllm serve flags]")
    fields["model"], fields["model_config"] = read_model(str(model))
    for name in (DRAFT_OPTION, "spec-model"):
        draft = options.get(name)
        # "ngram" and its like stand here too, and are no models.
        if isinstance(draft, str) and ("/" in draft or draft in PROFILES or Path(draft).exists()):
            fields["draft"], fields["draft_config"] = read_model(options.pop(name))
    if any("=" not in pair for pair in env):  # it is not echoed, since it may be a token by itself
        raise HarnessError("--env takes NAME=VALUE, and one has no =")
    variables = {name: value for name, _, value in (pair.partition("=") for pair in env)}
    try:
        return EngineCase(options=options, arguments=tuple(arguments), env=variables, **fields)
    except ValueError as error:
        raise HarnessError(str(error)) from None


@click.command("try", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.option(
    "--gpu", default=DEFAULT_GPU, show_default=True, help=f"{', '.join(GPUS)}, or sm89 and the like."
)
@click.option(
    "--gpus", type=click.IntRange(1), default=DEFAULT_GPUS, show_default=True, help="GPUs in the node."
)
@click.option(
    "--upto",
    type=click.Choice([*STAGES, "run"]),
    default="serve",
    show_default=True,
    help="The last stage.",
)
@click.option("--untraced", is_flag=True, help="Skip torch.compile, which takes most of the time.")
@click.option("--env", metavar="K=V", multiple=True, help="An environment variable for vLLM.")
@shared_options("vllm", "base", "jobs", "device", "known", "plugin", "oracles", "fail_on")
@click.argument("words", metavar="-- MODEL [VLLM SERVE FLAGS]", nargs=-1, type=click.UNPROCESSED)
def command(
    shared: Shared,
    gpu: str,
    gpus: int,
    upto: str,
    untraced: bool,
    env: tuple[str, ...],
    words: tuple[str, ...],
) -> int:
    """The verdict on one `vllm serve` command.

    MODEL is a folder with a config.json, a profile or a Hub id.
    """
    plugins = shared.suite_options().plugins
    case = serve_case(
        words,
        env,
        gpu=gpu,
        gpus=gpus,
        upto="serve" if upto == "run" else upto,
        plugins=plugins,
        traced=not untraced and upto in ("serve", "run"),
    )
    known = shared.known_list()
    with shared.session() as (session, progress):
        report, outcome = run_try(session, case, generate=upto == "run", known=known, listener=progress)
    return shared.finish(report, verdict_lines(report, case, outcome))
