from ..commands.conftest import *  # noqa: F403
