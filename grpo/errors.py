"""The two ways in which a command fails."""

import contextlib
from collections.abc import Iterator

from rewards.records import RewardError, RewardSetupError
from rollout_workers.errors import ActorError, StaleSampleError


class InputError(ValueError):
    """The config, data, model or rewards cannot work. Raised before training starts. Exit status 2."""


class RunError(RuntimeError):
    """A run that had started could not go on. Exit status 1."""


@contextlib.contextmanager
def public_errors() -> Iterator[None]:
    """Gives the errors of `rewards` and `rollout_workers`, which cannot import ours, their public type."""
    try:
        yield
    except RewardSetupError as error:
        raise InputError(str(error)) from error
    except (RewardError, ActorError, StaleSampleError) as error:
        raise RunError(str(error)) from error
