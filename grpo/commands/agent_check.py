"""The part of `grpo check` that runs an agent for one episode, and answers its calls with made-up replies."""

import contextlib
import re
import textwrap
from typing import Any

from grpo.commands import synthetic
from grpo.commands.episode_check import TRAINED, as_written, bracketed, cause_of, final_answer, made_up_call
from grpo.commands.reward_check import Finding, Played
from grpo.data.loading import PromptSet
from grpo.episodes.agent import AgentEpisode
from grpo.episodes.conversation import Conversations
from grpo.episodes.endpoint import Endpoint
from grpo.episodes.rollout import Draw, Rollout
from grpo.errors import InputError
from grpo.types import Trajectory
from rewards.records import ProcessLostError
from rollout_workers.types import Sample, Sampling


class AgentCheck:
    """Plays the source's first prompt when it is made. The first reply to a call with tools calls one."""

    def __init__(self, share: PromptSet, conversations: Conversations, sampling: Sampling, max_length: int) -> None:
        self.share, self.conversations, self.rollout, self.has_called = share, conversations, Rollout(), False
        problem, self.stops = share.prompts[0].problem, sampling.stop_token_ids
        with contextlib.closing(Endpoint()) as endpoint:
            self.episode = AgentEpisode(endpoint, conversations, problem, sampling, max_length, self.rollout)
            with contextlib.closing(driver := self.episode.play(0, 0)), contextlib.suppress(StopIteration):
                wanted = next(driver)
                while True:
                    try:
                        result: Any = self._made_up(wanted) if isinstance(wanted, Draw) else wanted()
                    except ProcessLostError as error:
                        wanted = driver.throw(error)
                    else:
                        wanted = driver.send(result)
        lost, settings = self.rollout.lost, self.episode.settings
        if lost and not self.rollout.turns:
            raise InputError(f"The agent gets no reply from the model on {problem.origin}: {cause_of(lost, settings)}")
        detail = f"A model may reply so too, and then this happens: {cause_of(lost, settings)}" if lost else ""
        self.findings = [Finding(f"the agent lost a made-up episode ({lost.failure})", detail)] if lost else []
        said = [float(number) for number in re.findall(r"-?\d+(?:\.\d+)?", final_answer(share))]
        if any(reward in said and reward not in (0, 1) for reward in self.rollout.rewards):
            detail = (
                "A number that it returns is a reward, so the model could name its own. Return an answer as a text."
            )
            self.findings.append(Finding("the agent's reward is the number in a made-up reply", detail))
        self.played = None if lost else Played(self.rollout.messages[: self.rollout.opening_length], None)

    def report(self) -> list[str]:
        rollout, settings = self.rollout, self.episode.settings
        lines = [
            f"\nThe agent of {self.share.source.title} made {self.episode.answered} of at most {settings.max_turns} "
            f"calls, with made-up replies. Only what is in {TRAINED.format('brackets')} is trained on:"
        ]
        for number, text in enumerate(bracketed(Trajectory.from_turns(rollout.turns), self.conversations.tokenizer)):
            lines += ["The next call does not go on from that one, so the episode forks:"] * bool(number)
            lines += [f"  | {line}" for line in text.split("\n")]
        if not self.played:
            return [*lines, "The episode was lost there, so the rewards were not tried."]
        if rollout.rewards:
            return [*lines, f"The agent's reward: {sum(rollout.rewards):.3g}, at weight {settings.weight:g}"]
        returned = "its last turn" if rollout.returned is None else repr(textwrap.shorten(rollout.returned, 200))
        return [*lines, f"The completion that rewards get: {returned}"]

    def _made_up(self, draw: Draw) -> list[Sample]:
        assert self.episode.asked
        dialect, codec = self.episode.asked.dialect, self.conversations.codec
        call = None if self.has_called else made_up_call(dialect.tool_format.schemas, self.share)
        self.has_called |= bool(call)
        text, stop = as_written(dialect, call, final_answer(self.share), self.stops)
        if synthetic.is_opened(codec.decode(list(draw.request.prompt_ids))):
            text = f"{synthetic.THOUGHT}\n</think>\n\n{text}"
        ids = codec.encode(text) + stop
        return [Sample(ids, [0.0] * len(ids), "stop", 0)] * draw.sampling.samples
