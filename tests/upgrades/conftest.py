"""The toy target's fixtures."""

from ..spine.toy.fixtures import *  # noqa: F403
