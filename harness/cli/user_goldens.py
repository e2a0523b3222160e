"""The option that names a user's goldens, and their loading."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from vllm_harness.cli.shared import Shared
from vllm_harness.suites.golden.format import USER_FOLDER, Golden, built_in_folder, read_goldens, user_folders

goldens_option = click.option(
    "--goldens",
    multiple=True,
    type=click.Path(path_type=Path),
    help=f"A folder of your own goldens. Default: the nearest {USER_FOLDER}/.",
)


def all_goldens(folders: Sequence[Path]) -> list[Golden]:
    return read_goldens(user_folders(folders, Path.cwd()))


def is_built_in(golden: Golden) -> bool:
    return golden.path.parent == built_in_folder().resolve()


def trusted_goldens(shared: Shared, folders: Sequence[Path]) -> list[Golden]:
    goldens = all_goldens(folders)
    for golden in goldens:
        if not is_built_in(golden):
            shared.require_trust(golden.path, golden.loads_code())
    return goldens
