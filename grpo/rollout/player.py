"""Plays episodes, in which the policy takes turns with tools or an environment. Start reading at `_play`."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from grpo.data.order import derive_seed
from grpo.data.prompts import Prompt, PromptEncoder
from grpo.errors import InputError
from grpo.rollout.episodes import Episode, FinishReason
from grpo.rollout.pool import WorkerPool
from grpo.rollout.turns import TurnRequest, TurnSampler
from grpo.types import Turn
from rewards.environments.pool import Environment, EpisodeProcess
from rewards.environments.records import EpisodeLostError, Start
from rewards.scorer import Scorer
from rollout_workers.types import Request, Sampling

# An episode is a generator. It yields a turn to draw or a call that blocks, and is sent the result.
Steps = Generator[TurnRequest | Callable[[], Any], Any, None]
SLICE_SECONDS = 0.05  # how long the engines work before they are given the turns that have become ready


@dataclass(frozen=True)
class EpisodePlayer:
    pool: WorkerPool
    scorer: Scorer  # which holds the environments
    encoder: PromptEncoder

    def play(self, prompts: Sequence[Prompt], seeds: Sequence[int], sampling: Sampling) -> dict[int, list[Episode]]:
        """Plays a group of episodes for each prompt that has an environment, and returns them by its index."""
        groups = {
            index: [
                Episode(prompt, index, derive_seed(seed, "reset"), derive_seed(seed, "episode", i), self.pool.version)
                for i in range(sampling.samples)
            ]
            for index, (prompt, seed) in enumerate(zip(prompts, seeds, strict=True))
            if prompt.problem.layout.environment
        }
        if settings := [self._environment(group[0]).settings for group in groups.values()]:
            _run(
                [self._play(episode, sampling) for group in groups.values() for episode in group],
                TurnSampler(self.pool),
                at_once=min(each.max_concurrent for each in settings),
                in_rounds=any(each.reproducible for each in settings),
            )
        return groups

    def _play(self, episode: Episode, sampling: Sampling) -> Steps:
        problem = episode.prompt.problem
        episode.messages = self.encoder.messages(problem)
        start = Start(
            episode.messages, problem.content, problem.answer, problem.columns, episode.group_seed, episode.seed
        )
        wants_snapshot = "environment" in self.scorer.costly_fields(problem.layout.rewards)
        episode.opening_length, process = len(episode.messages), list[EpisodeProcess]()
        try:
            # The call itself keeps the process, so that it is closed even if the episode is given up meanwhile.
            yield _timed(episode, lambda: process.append(self._environment(episode).start(start)))
            episode.finish_reason = yield from self._take_turns(episode, process[0], sampling)
            ending = yield _timed(episode, partial(process[0].finish, wants_snapshot))
            episode.rewards += [] if ending.reward is None else [ending.reward]
            episode.snapshot = ending.snapshot
        except EpisodeLostError as lost:
            episode.finish_reason, episode.lost = "failed", lost
        except InputError as error:  # the chat template refuses what the environment has written
            episode.finish_reason, episode.lost = "failed", EpisodeLostError("exception", str(error))
        finally:
            for each in process:
                each.close()

    def _take_turns(
        self, episode: Episode, process: EpisodeProcess, sampling: Sampling
    ) -> Generator[TurnRequest | Callable[[], Any], Any, FinishReason]:
        environment, longest = self._environment(episode), self.pool.spec.engine_spec.max_length
        settings, reads_text = environment.settings, environment.description.reads_text
        conversation = self.encoder.conversation(episode.prompt.problem, process.opening, sampling.stop_token_ids)
        episode.messages, episode.opening_length = conversation.messages, len(process.opening)
        for number in range(settings.max_turns):
            context = conversation.context
            room = min(longest, settings.max_context_tokens or longest) - len(context)
            if room < 1 and number == 0:
                raise EpisodeLostError("value", no_room_for_a_turn(len(context)))
            if room < 1:
                return "max_context"
            request = Request(context, derive_seed(episode.seed, "turn", number))
            limit = min(room, sampling.max_new_tokens)
            sample = yield TurnRequest(episode.group, request, replace(sampling, samples=1, max_new_tokens=limit))
            episode.add_turn(Turn(context, sample))
            action = conversation.add_turn(sample.token_ids, sample.finished)
            as_last: FinishReason = "stop" if sample.finished else "max_context" if limit == room else "length"
            if not reads_text and not (action.calls and sample.finished):
                return as_last
            episode.tool_calls += len(action.calls) * bool(environment.description.tools)
            reply = yield _timed(episode, partial(process.act, action))
            episode.rewards += [] if reply.reward is None else [reply.reward]
            episode.tool_errors += reply.tool_errors
            if reply.done:
                return as_last
            if number + 1 < settings.max_turns:
                cut = conversation.add_replies(reply.messages, settings.max_observation_tokens)
            else:  # only rewards and logs will read them
                episode.messages, cut = conversation.messages + reply.messages, 0
            episode.cut_observations += max(cut, reply.cut_observations)
        return "max_turns"

    def _environment(self, episode: Episode) -> Environment:
        return self.scorer.environments[str(episode.prompt.problem.layout.environment)]


def no_room_for_a_turn(tokens: int) -> str:
    return f"Its opening has {tokens:,} tokens, which leaves no room for a turn. Raise environment.max_context_tokens."


def _timed(episode: Episode, call: Callable[[], Any]) -> Callable[[], Any]:
    def timed() -> Any:
        start = time.perf_counter()
        try:
            return call()
        finally:
            episode.waited += time.perf_counter() - start

    return timed


def _run(episodes: Sequence[Steps], sampler: TurnSampler, at_once: int, in_rounds: bool) -> None:
    """Runs the episodes to their ends. Their blocking calls go to threads, and all else happens in this one.

    In rounds, the engines get the next turns only when no call is left. So timing never decides which turns are
    batched together, and a run can be repeated to the bit.
    """
    waiting, calls = deque(range(len(episodes))), dict[Future[Any], int]()
    threads = ThreadPoolExecutor(at_once, "episode")

    def resume(number: int, result: Any = None, error: BaseException | None = None) -> None:
        with contextlib.suppress(StopIteration):
            wanted = episodes[number].throw(error) if error else episodes[number].send(result)
            if isinstance(wanted, TurnRequest):
                sampler.pending[number] = wanted
            else:
                calls[threads.submit(wanted)] = number

    try:
        while waiting or calls or sampler.pending:
            while waiting and len(calls) + len(sampler.pending) < at_once:
                resume(waiting.popleft())
            if sampler.pending and not (in_rounds and calls):
                for number, sample in sorted(sampler.advance(None if in_rounds else SLICE_SECONDS).items()):
                    resume(number, sample)
            timeout = 0 if sampler.pending and not in_rounds else None
            done, _ = wait(calls, timeout, ALL_COMPLETED if in_rounds else FIRST_COMPLETED)
            for call in sorted(done, key=calls.__getitem__):
                error = call.exception()
                resume(calls.pop(call), None if error else call.result(), error)
    finally:  # after an error, each process is closed as soon as no thread is using it
        threads.shutdown(wait=False, cancel_futures=True)
        for number in set(range(len(episodes))) - set(calls.values()):
            episodes[number].close()
        for call, number in calls.items():
            call.add_done_callback(partial(lambda steps, _: steps.close(), episodes[number]))
