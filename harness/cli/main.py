"""The `vllm-harness` command: finds a subcommand, and turns every failure into a message and a status."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import pkgutil
import signal
import sys
import traceback
from pathlib import Path
from typing import NoReturn

import click

from vllm_harness.cli import stale_reports
from vllm_harness.errors import HarnessError
from vllm_harness.files.cache import cache_root
from vllm_harness.files.settings import read_settings
from vllm_harness.reports.text import printable
from vllm_harness.strategies.credentials import redacted_text

# Each module has a `command`, and is imported only when it is needed.
_COMMANDS = (
    "check",
    "try",
    "exec",
    "fuzz",
    "diff",
    "replay",
    "bisect",
    "golden",
    "fidelity",
    "doctor",
    "report",
    "cache",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module = "try_command" if cmd_name == "try" else cmd_name
        command: click.Command = pkgutil.resolve_name(f"vllm_harness.cli.{module}:command")
        return command


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
@click.version_option(package_name="vllm-harness")
@click.pass_context
def cli(context: click.Context) -> None:
    """Test real vLLM with no GPU.

    Exit status: 0 nothing new, 1 findings, 2 the harness could not do the job.
    """
    name = context.invoked_subcommand or ""
    settings = read_settings(Path.cwd())
    subcommands = getattr(cli.get_command(context, name), "commands", {})
    context.default_map = {name: settings | dict.fromkeys(subcommands, settings)}


def _fail(message: str) -> NoReturn:
    stale_reports.report_failure(sys.argv[1:], redacted_text(message))
    with contextlib.suppress(BrokenPipeError):
        click.echo(f"vllm-harness: {printable(redacted_text(message))}", err=True)
    sys.exit(2)


def main() -> NoReturn:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):  # a locale may lack a character of a message
        sys.stdout.reconfigure(errors="backslashreplace")
    # Hypothesis would make a folder in the working directory, which may be the checkout under test.
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", str(cache_root() / "hypothesis"))
    stale_reports.WRITTEN.clear()
    try:
        sys.exit(cli.main(prog_name="vllm-harness", standalone_mode=False) or 0)
    except click.ClickException as error:
        stale_reports.report_failure(sys.argv[1:], redacted_text(error.format_message()))
        error.show(shown := io.StringIO())
        click.echo(redacted_text(shown.getvalue()), err=True, nl=False)
        sys.exit(2)
    except (click.Abort, KeyboardInterrupt):
        click.echo("vllm-harness: interrupted", err=True)
        sys.exit(130)
    except HarnessError as error:
        _fail(str(error))
    except OSError as error:
        cause = (
            "the disk is full"
            if error.errno in (errno.ENOSPC, errno.EDQUOT)
            else error.strerror or str(error)
        )
        _fail(f"{error.filename}: {cause}" if error.filename else cause)
    except Exception:
        # Python's own status would be 1, which says that vLLM is at fault.
        traceback.print_exc()
        _fail("internal error: this is a bug in the harness, not in vLLM")
