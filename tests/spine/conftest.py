"""The toy target's fixtures."""

from .toy.fixtures import *  # noqa: F403
