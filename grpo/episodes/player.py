"""The drivers, which ask for a rollout's turns. A prompt asks once, and an environment or an agent until it is done."""

from collections.abc import Callable, Generator
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from grpo.data.order import derive_seed
from grpo.data.problems import Problem
from grpo.data.prompts import Prompt
from grpo.episodes.conversation import Conversations
from grpo.episodes.gallery import take_images, with_own_pictures
from grpo.episodes.rollout import Draw, Driver, FinishReason, Rollout, timed
from grpo.errors import InputError
from grpo.types import Turn
from rewards.environments.pool import EpisodeProcess
from rewards.environments.records import Start
from rewards.records import ProcessLostError
from rollout_workers.types import Request, Sampling

if TYPE_CHECKING:
    from grpo.episodes.endpoint import Endpoint


@dataclass(frozen=True)
class Player:
    conversations: Conversations
    max_length: int  # of a context and its turn, in the engines
    costly_fields: Callable[[tuple[str, ...]], Any]  # what the rewards with these labels read
    endpoint: "Endpoint | None" = None  # for agents

    def drivers(self, prompt: Prompt, seed: int, sampling: Sampling, rollouts: list[Rollout]) -> list[Driver]:
        """Those that fill in a group's rollouts."""
        if not prompt.problem.layout.environment:
            return [_ask_once(prompt, seed, sampling, rollouts)]
        seeds = ((derive_seed(seed, "reset"), derive_seed(seed, "episode", n)) for n in range(len(rollouts)))
        play = self._play_agent if prompt.problem.layout.environment.settings.is_agent else self._play
        return [play(prompt.problem, each, sampling, *own) for each, own in zip(rollouts, seeds, strict=True)]

    def _play_agent(self, problem: Problem, rollout: Rollout, sampling: Sampling, group_seed: int, seed: int) -> Driver:
        from grpo.episodes.agent import AgentEpisode  # OpenAI's types are slow to import

        assert self.endpoint
        episode = AgentEpisode(self.endpoint, self.conversations, problem, sampling, self.max_length, rollout)
        yield from episode.play(group_seed, seed)

    def _play(self, problem: Problem, rollout: Rollout, sampling: Sampling, group_seed: int, seed: int) -> Driver:
        environment = problem.layout.environment
        assert environment
        rollout.messages = self.conversations.encoder.messages(problem)
        start = Start(rollout.messages, problem.content, problem.answer, problem.columns, group_seed, seed)
        wants_snapshot = "environment" in self.costly_fields(problem.layout.rewards)
        rollout.opening_length, process = len(rollout.messages), list[EpisodeProcess]()
        try:
            # The call itself keeps the process, so that it is closed even if the episode is given up meanwhile.
            yield timed(rollout, lambda: process.append(environment.start(start)))
            rollout.finish_reason = yield from self._take_turns(problem, rollout, process[0], sampling, seed)
            ending = yield timed(rollout, partial(process[0].finish, wants_snapshot))
            rollout.rewards += [] if ending.reward is None else [ending.reward]
            rollout.snapshot = ending.snapshot
        except ProcessLostError as lost:
            rollout.finish_reason, rollout.lost = "failed", lost
        except InputError as error:  # the chat template refuses what the environment has written
            rollout.finish_reason, rollout.lost = "failed", ProcessLostError("exception", str(error))
        finally:
            for each in process:
                each.close()

    def _take_turns(
        self, problem: Problem, rollout: Rollout, process: EpisodeProcess, sampling: Sampling, seed: int
    ) -> Generator[Draw | Callable[[], Any], Any, FinishReason]:
        environment = problem.layout.environment
        assert environment
        settings, reads_text = environment.settings, environment.description.reads_text
        problem, encoder = with_own_pictures(problem), self.conversations.encoder
        rollout.pictures, opening = problem.pictures, take_images(encoder, problem, process.opening)
        conversation = self.conversations.start(problem, opening, sampling.stop_token_ids)
        rollout.messages, rollout.opening_length = conversation.messages, len(process.opening)
        for number in range(settings.max_turns):
            context = conversation.context
            room = min(self.max_length, settings.max_context_tokens or self.max_length) - len(context)
            if room < 1 and number == 0:
                raise ProcessLostError("value", no_room_for_a_turn(len(context)))
            if room < 1:
                return "max_context"
            images, limit = (
                encoder.images_in(problem, context, conversation.messages),
                min(room, sampling.max_new_tokens),
            )
            request = Request(context, derive_seed(seed, "turn", number), images)
            (sample,) = yield Draw(request, replace(sampling, samples=1, max_new_tokens=limit))
            rollout.add_turn(Turn(context, sample, images))
            action = conversation.add_turn(sample.token_ids, sample.finished)
            as_last: FinishReason = "stop" if sample.finished else "max_context" if limit == room else "length"
            if not reads_text and not (action.calls and sample.finished):
                return as_last
            rollout.tool_calls += len(action.calls) * bool(environment.description.tools)
            reply = yield timed(rollout, partial(process.act, action))
            rollout.rewards += [] if reply.reward is None else [reply.reward]
            rollout.tool_errors += reply.tool_errors
            if reply.done:
                return as_last
            replies = take_images(encoder, problem, reply.messages)
            if number + 1 < settings.max_turns:
                cut = conversation.add_replies(replies, settings.max_observation_tokens)
            else:  # only rewards and logs will read them
                rollout.messages, cut = conversation.messages + replies, 0
            rollout.cut_observations += max(cut, reply.cut_observations)
        return "max_turns"


def _ask_once(prompt: Prompt, seed: int, sampling: Sampling, rollouts: list[Rollout]) -> Driver:
    """One request serves the whole group, so that the engine computes the prompt once."""
    context = np.array(prompt.token_ids, np.int32)
    samples = yield Draw(Request(context, seed, prompt.images), sampling)
    for rollout, sample in zip(rollouts, samples, strict=True):
        rollout.add_turn(Turn(context, sample, prompt.images))
        rollout.finish_reason = sample.finish_reason


def no_room_for_a_turn(tokens: int) -> str:
    return f"Its opening has {tokens:,} tokens, which leaves no room for a turn. Raise environment.max_context_tokens."
