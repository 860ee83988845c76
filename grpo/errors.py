"""MERGED: The two ways in which a command fails.

How a rollout worker or the learner fails.
"""

import contextlib
import errno
import os
from collections.abc import Iterator

from rewards.records import RewardError, RewardSetupError


class ActorError(RuntimeError):
    """It raised an error, or cannot be reached any more."""


class ActorLostError(ActorError):
    """It died or hangs, so another might do the same work."""


class ClusterError(RuntimeError):
    """A cluster cannot be joined, or a node lacks something. Found before a run starts."""


class StaleSampleError(RuntimeError):
    """A sample was drawn with other weights than the last that were sent."""


class WorkerBehindError(Exception):
    """A worker lacks the weights, and cannot be given them now."""


class InputError(ValueError):
    """The config, data, model or rewards cannot work. Raised before training starts. Exit status 2."""


class RunError(RuntimeError):
    """A run that had started could not go on. Exit status 1."""


def is_disk_full(error: BaseException) -> bool:
    """By its text, as it may come from another process, or from a library that is not written in Python."""
    return any(os.strerror(code).lower() in str(error).lower() for code in (errno.ENOSPC, errno.EDQUOT))


@contextlib.contextmanager
def public_errors(started: bool = False) -> Iterator[None]:
    """Gives the errors of `rewards` and `rollout_workers`, which cannot import ours, their public type."""
    try:
        yield
    except (RewardSetupError, ClusterError) as error:
        raise (RunError if started else InputError)(str(error)) from error
    except (RewardError, ActorError, StaleSampleError, OSError) as error:
        advice = "\nThe disk is full. Saved checkpoints are whole. Free some space, or lower checkpoint.keep."
        raise RunError(f"{error}{advice * is_disk_full(error)}") from error
