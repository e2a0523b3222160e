"""`vllm-harness try`."""

from __future__ import annotations

import functools
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import click
import yaml

from vllm_harness.cli.gpu_options import gpu_options
from vllm_harness.cli.shared import Shared, shared_options
from vllm_harness.commands.trying import architecture_case, run_try
from vllm_harness.errors import HarnessError
from vllm_harness.files.models import is_architecture, read_bytes, read_whole_model, weights_folder
from vllm_harness.files.named_paths import NamedPaths
from vllm_harness.files.reading import read_yaml
from vllm_harness.reports.verdict import verdict_lines
from vllm_harness.strategies.command_line import Options, from_words, pasted_command
from vllm_harness.strategies.credentials import redacted
from vllm_harness.strategies.engine.case import DEFAULT_GPUS, DRAFT_OPTION, STAGES, EngineCase
from vllm_harness.strategies.engine.profiles import PROFILES
from vllm_harness.strategies.models.case import ModelCase


def serve_case(
    words: Sequence[str],
    env: Sequence[str] = (),
    *,
    trust: bool = False,
    real_weights: bool = False,
    derive: Callable[[str, int], ModelCase] | None = None,
    **fields: Any,
) -> EngineCase:
    """The case for what follows `vllm serve`. It holds the files that it names, and so replays alone.

    With `trust`, those include a model's own code. `derive` makes a case of an architecture's name.
    """
    try:
        assignments, words = pasted_command(words)
    except ValueError as error:
        raise HarnessError(f"the command cannot be split into words: {error}") from None
    env = [*assignments, *env]
    model, flags = (words[0], words[1:]) if words and not words[0].startswith("-") else (None, words)
    options, arguments = from_words(flags)
    config_file = Path(str(options.pop("config"))) if "config" in options else None
    in_file = read_yaml(config_file) if config_file else None
    token = _hub_token({**(in_file or {}), **options}, env)
    model = str(model or options.pop("model", None) or (in_file or {}).get("model") or "")
    if not model:
        raise HarnessError("the model is missing; write: vllm-harness try -- MODEL [vllm serve flags]")
    stated = {str(name).replace("_", "-"): value for name, value in {**(in_file or {}), **options}.items()}
    weights = fields.get("upto") != "config" and stated.get("load-format") != "dummy"
    revision = str(stated.get("revision") or "main")
    for name in (DRAFT_OPTION, "spec-model"):
        draft = options.get(name)
        # "ngram" and its like stand here too, and are no models.
        if isinstance(draft, str) and ("/" in draft or draft in PROFILES or Path(draft).exists()):
            whole = read_whole_model(options.pop(name), code=trust, token=token, weights=weights)
            fields["draft"], fields["draft_config"], fields["draft_files"] = whole
    paths = NamedPaths(code=trust, token=token)
    options, arguments = paths.moved(options), paths.moved_words(arguments)
    if config_file:
        # Written out again, so that neither its secrets nor its comments reach a report.
        text = yaml.safe_dump(redacted(paths.moved(in_file)), sort_keys=False)
        if (encoding := json.detect_encoding(read_bytes(config_file))).startswith("utf-8"):
            fields["yaml"] = text
        else:  # it is for vLLM to say whether it can read that
            arguments += ["--config", paths.carry_file(config_file.name, text.encode(encoding))]
    make: Callable[..., EngineCase] = EngineCase
    if derive and is_architecture(model):
        stages = options.get("pipeline-parallel-size")
        derived = derive(model, stages if isinstance(stages, int) and stages > 0 else 1)
        needed = tuple(name for name in derived.needed if name not in options)
        make, options = functools.partial(derived.replace, needed=needed), derived.options | options
    else:
        whole = read_whole_model(model, code=trust, revision=revision, token=token, weights=weights)
        fields["model"], fields["model_config"], fields["model_files"] = whole
    if real_weights:
        fields["real_weights"] = str(weights_folder(model, revision=revision, token=token))
    if any("=" not in pair for pair in env):  # it is not echoed, since it may be a token by itself
        raise HarnessError("--env takes NAME=VALUE, and one has no =")
    variables = {name: value for name, _, value in (pair.partition("=") for pair in env)}
    try:
        return make(options=options, arguments=tuple(arguments), env=variables, files=paths.files, **fields)
    except ValueError as error:
        raise HarnessError(str(error)) from None


def _hub_token(options: Options, env: Sequence[str]) -> str:
    """Return the token that the command itself gives, if any. A bare --hf-token asks for the stored one."""
    in_env = [pair.removeprefix("HF_TOKEN=") for pair in env if pair.startswith("HF_TOKEN=")]
    given = (options.get("hf-token"), options.get("hf_token"), *in_env[-1:])
    return next((token for token in given if isinstance(token, str)), "")


class _NeedsTheTarget(Exception):
    pass


def _needs_the_target(_name: str, _stages: int) -> NoReturn:
    raise _NeedsTheTarget


@click.command("try", context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@gpu_options(usual_count=DEFAULT_GPUS)
@click.option(
    "--upto",
    type=click.Choice(STAGES),
    default="serve",
    show_default=True,
    help="The last stage.",
)
@click.option("--untraced", is_flag=True, help="Skip torch.compile, which takes most of the time.")
@click.option("--real-weights", is_flag=True, help="At --upto run, use the model's own weights.")
@click.option("--env", metavar="K=V", multiple=True, help="An environment variable for vLLM.")
@click.option("--verbose", is_flag=True, help="Show each warning whole, and the traceback.")
@shared_options("vllm", "base", "jobs", "device", "known", "plugin", "oracles", "fail_on", "trust")
@click.argument("words", metavar="-- MODEL [VLLM SERVE FLAGS]", nargs=-1, type=click.UNPROCESSED)
def command(
    shared: Shared,
    gpu: str,
    gpu_memory: int,
    gpus: int,
    upto: str,
    untraced: bool,
    real_weights: bool,
    verbose: bool,
    env: tuple[str, ...],
    words: tuple[str, ...],
) -> int:
    """The verdict on one `vllm serve` command.

    MODEL is a folder with a config.json, a Hub id, a profile, or an architecture such as Gemma3ForCausalLM.
    Only with --trust does a model's own code run.
    """
    if real_weights and upto != "run":
        raise HarnessError("--real-weights needs --upto run, since no other stage computes values")
    plugins = shared.suite_options().plugins
    make_case = functools.partial(
        serve_case,
        words,
        env,
        trust=shared.trust,
        real_weights=real_weights,
        gpu=gpu,
        gpus=gpus,
        gpu_memory_mib=gpu_memory,
        upto="serve" if upto == "run" else upto,
        plugins=plugins,
        traced=not untraced and upto in ("serve", "run"),
    )
    # Bad input is told before a release is installed. Only an architecture's name has to wait for that.
    try:
        case: EngineCase | None = make_case(derive=_needs_the_target)
    except _NeedsTheTarget:
        case = None
    known = shared.known_list()
    with shared.session() as (session, progress):
        case = case or make_case(derive=functools.partial(architecture_case, session, gpu))
        report, outcome = run_try(session, case, generate=upto == "run", known=known, listener=progress)
    return shared.finish(report, verdict_lines(report, case, outcome, verbose=verbose))
