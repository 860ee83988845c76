"""A config's rewards and environments, which are started and ended together."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from rewards.environments.pool import Environment
from rewards.environments.settings import EnvironmentSettings
from rewards.scorer import Scorer
from rewards.settings import RewardSettings


class UserCode(NamedTuple):
    scorer: Scorer
    environments: list[Environment]


@contextlib.contextmanager
def running(
    rewards: Sequence[RewardSettings],
    environments: Mapping[str, EnvironmentSettings],
    keep_going: bool,
    scrub: Callable[[str], str],
) -> Iterator[UserCode]:
    with Scorer(rewards, keep_going, environments, scrub) as scorer, contextlib.ExitStack() as stack:
        started = (contextlib.closing(Environment(settings, key, scrub)) for key, settings in environments.items())
        yield UserCode(scorer, list(map(stack.enter_context, started)))
