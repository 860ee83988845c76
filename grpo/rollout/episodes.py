"""The record of an episode, and what rewards, the learner and the logs are given of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean
from typing import Any, Literal

import numpy as np

from grpo.data.prompts import Prompt
from grpo.runs.secrets import Secrets
from grpo.types import Metrics, Trajectory, Turn
from rewards.environments.records import EpisodeLostError, Message, plain_copy
from rewards.records import Outcome, RewardInput, written_out
from rollout_workers.types import Sample

FinishReason = Literal["stop", "length", "max_turns", "max_context", "failed"]


@dataclass
class Episode:
    prompt: Prompt
    group: int
    group_seed: int
    seed: int
    weights_version: int
    turns: list[Turn] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    opening_length: int = 0  # the messages before the first turn
    finish_reason: FinishReason = "max_turns"
    rewards: list[float] = field(default_factory=list)
    lost: EpisodeLostError | None = None
    snapshot: bytes | None = None
    tool_calls: int = 0
    tool_errors: int = 0
    cut_observations: int = 0
    waited: float = 0.0  # seconds, for the environment

    @property
    def outcome(self) -> Outcome:
        if self.lost:
            return Outcome(failure=self.lost.failure, detail=self.lost.detail, excused=not self.turns)
        return Outcome(math.fsum(self.rewards) if self.rewards else None)

    def as_sample(self) -> Sample:
        """All that the policy sampled, turn after turn."""
        ids = np.concatenate([np.empty(0, np.int32), *(turn.sample.token_ids for turn in self.turns)])
        return Sample(ids, (), "stop" if self.finish_reason == "stop" else "length", self.weights_version)

    def last_sample(self) -> Sample:
        return self.turns[-1].sample if self.turns else self.as_sample()

    def reward_input(self, last_turn: RewardInput, tokenizer: Any) -> RewardInput:
        """Rewards get the last turn as the completion, and may ask for more."""
        whole, transcript = self.as_sample(), last_turn.transcript
        if transcript and self.turns:
            ids = [*self.turns[-1].context.tolist(), *self.turns[-1].sample.token_ids.tolist()]
            transcript = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        return replace(
            last_turn,
            completion_ids=whole.token_ids,
            finished=whole.finished,
            transcript=transcript,
            plain_completion=self._after_prompt(tokenizer),
            messages=self.messages,
            opening_length=self.opening_length,
            environment=self.snapshot,
            environment_key=self.prompt.problem.layout.environment,
            episode=self.outcome,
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
        """An observation may quote a secret, as in the message of a tool's exception."""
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
        }

    def trajectory(self) -> Trajectory:
        return Trajectory.from_turns(self.turns)

    def add_turn(self, turn: Turn) -> None:
        """Where the new context extends the earlier ones, they become views of it, so each token is held once."""
        self.turns.append(turn)
        for number in reversed(range(len(self.turns) - 1)):
            if not turn.extends(earlier := self.turns[number]):
                break
            self.turns[number] = Turn(turn.context[: len(earlier.context)], earlier.sample)


def episode_metrics(episodes: Sequence[Episode]) -> Metrics:
    if not episodes:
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
