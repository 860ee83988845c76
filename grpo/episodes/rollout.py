"""The record of a rollout, and what rewards, the learner and the logs are given of it."""

import math
import time
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np

from grpo.data.image_tokens import shown_in
from grpo.data.pictures import Pictures
from grpo.runs.secrets import Secrets
from grpo.types import Metrics, Turn
from rewards.environments.records import Message, plain_copy
from rewards.reasoning import opening_of
from rewards.records import Outcome, ProcessLostError, RewardInput, Score, written_out
from rollout_workers.types import Ints, Request, Sampling

FinishReason = Literal["stop", "length", "max_turns", "max_context", "failed"]


class Draw(NamedTuple):
    request: Request
    sampling: Sampling


# A driver yields a draw or a call that blocks, and is sent the samples or the result.
Driver = Generator[Draw | Callable[[], Any], Any, None]


@dataclass(eq=False)
class Rollout:
    """A list of turns, with its score. A plain sample has one turn, and an episode any number."""

    turns: list[Turn] = field(default_factory=list)
    finish_reason: FinishReason = "max_turns"
    weights_version: int = 0  # of its first token
    text: str = ""  # of its last turn, for rewards and logs only. It is never encoded again.
    score: Score = field(default_factory=lambda: Score(None, {}))
    # The rest is what an environment has added.
    messages: list[Message] = field(default_factory=list)
    pictures: Pictures = field(default_factory=dict)  # those that the messages have marks for
    opening_length: int = 0  # the messages before the first turn
    rewards: list[float] = field(default_factory=list)
    lost: ProcessLostError | None = None
    snapshot: bytes | None = None
    tool_calls: int = 0
    tool_errors: int = 0
    cut_observations: int = 0
    waited: float = 0.0  # seconds, for the environment
    # And what an agent has.
    calls: list[dict[str, Any]] = field(default_factory=list)
    returned: str | None = None  # the text that rewards get in place of the last turn
    extras: dict[str, float] = field(default_factory=dict)
    lacks_reward: bool = False  # as it was stopped at a bound

    @property
    def token_ids(self) -> Ints:
        """All that the policy sampled, turn after turn."""
        parts = [turn.sample.token_ids for turn in self.turns]
        return parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int32), *parts])

    @property
    def lengths(self) -> list[int]:
        return [len(turn.sample.token_ids) for turn in self.turns]

    @property
    def version_spans(self) -> list[tuple[int, int]]:
        return [span for turn in self.turns for span in turn.sample.version_spans]

    @property
    def last_turn(self) -> tuple[Ints, bool]:
        """Its ids, and whether it ended before the limit."""
        return (
            (self.turns[-1].sample.token_ids, self.turns[-1].sample.finished) if self.turns else (self.token_ids, False)
        )

    def reward_input(
        self, last_turn: RewardInput, tokenizer: Any, environment: str | None, wanted: set[str]
    ) -> RewardInput:
        """Rewards get the last turn as the completion. If it was played in an environment, they may ask for more."""
        if environment is None:
            return last_turn
        if (transcript := last_turn.transcript) and self.turns:
            ids = [*self.turns[-1].context.tolist(), *self.turns[-1].sample.token_ids.tolist()]
            transcript = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        outcome = Outcome(math.fsum(self.rewards) if self.rewards else None, self.extras, unfinished=self.lacks_reward)
        if self.lost:
            outcome = Outcome(failure=self.lost.failure, detail=self.lost.detail, excused=not self.turns)
        seen = replace(
            last_turn,
            completion_ids=self.token_ids,
            finished=self.finish_reason == "stop",
            transcript=transcript,
            plain_completion=self._after_prompt(tokenizer) if "plain_completion" in wanted else "",
            messages=self.messages,
            images=shown_in(self.messages, self.pictures) if self.pictures else last_turn.images,
            opening_length=self.opening_length,
            environment=self.snapshot,
            environment_key=environment,
            episode=outcome,
        )
        if self.returned is None or self.returned.strip() == seen.completion.strip():
            return seen
        return replace(
            seen,
            completion=self.returned,
            plain_completion=self.returned,
            messages=[*self.messages, {"role": "assistant", "content": self.returned}],
            # This text is no part of any reasoning that the chat template has opened.
            rendered_prompt=seen.rendered_prompt.removesuffix(opening_of(seen.rendered_prompt, seen.reasoning_markers)),
        )

    def _after_prompt(self, tokenizer: Any) -> str:
        """All turns and replies as the model read them, unless the chat template has rewritten some."""
        if not (self.turns and all(later.extends(turn) for turn, later in pairwise(self.turns))):
            return written_out(self.messages[self.opening_length :])
        ids = [
            *self.turns[-1].context[len(self.turns[0].context) :].tolist(),
            *self.turns[-1].sample.token_ids.tolist(),
        ]
        return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def for_logs(self, secrets: Secrets) -> dict[str, Any]:
        """Its conversation, if it had one. An observation may quote a secret, as a tool's exception can."""
        if not self.messages:
            return {}
        return {
            "messages": [
                message
                | {key: plain_copy(message[key], secrets.scrub) for key in message.keys() & {"content", "returned"}}
                for message in self.messages
            ],
            "opening_messages": self.opening_length,
            "turns": len(self.turns),
            "tool_calls": self.tool_calls,
            "tool_errors": self.tool_errors,
        } | (
            {key: plain_copy(getattr(self, key), secrets.scrub) for key in ("messages", "calls")} if self.calls else {}
        )

    def text_for_logs(self, secrets: Secrets) -> str:
        return self.text if self.returned is None else secrets.scrub(self.text)

    def add_turn(self, turn: Turn) -> None:
        """Where the new context extends the earlier ones, they become views of it, so each token is held once."""
        self.turns.append(turn)
        self.weights_version = self.turns[0].sample.weights_version
        for number in reversed(range(len(self.turns) - 1)):
            if not turn.extends(earlier := self.turns[number]):
                break
            self.turns[number] = replace(earlier, context=turn.context[: len(earlier.context)])


def episode_metrics(rollouts: Sequence[Rollout]) -> Metrics:
    if not (episodes := [rollout for rollout in rollouts if rollout.messages]):
        return {}
    return {
        "turns/mean": fmean(len(episode.turns) for episode in episodes),
        "turns/max": max(len(episode.turns) for episode in episodes),
        "tools/calls": fmean(episode.tool_calls for episode in episodes),
        "tools/errors": fmean(episode.tool_errors for episode in episodes),
        "tools/cut": fmean(episode.cut_observations for episode in episodes),
        "finish/max_turns": fmean(episode.finish_reason == "max_turns" for episode in episodes),
        "finish/max_context": fmean(episode.finish_reason == "max_context" for episode in episodes),
    }


def timed(rollout: Rollout, call: Callable[[], Any]) -> Callable[[], Any]:
    def timing() -> Any:
        start = time.perf_counter()
        try:
            return call()
        finally:
            rollout.waited += time.perf_counter() - start

    return timing
