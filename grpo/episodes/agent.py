"""The driver of an agent's episode: it asks the scheduler for a turn whenever the agent calls the endpoint."""

import contextlib
import json
import math
import re
import time
from collections import Counter
from collections.abc import Generator
from dataclasses import replace
from typing import Any

from grpo.data.call_style import CallStyle
from grpo.data.order import derive_seed
from grpo.data.problems import Problem
from grpo.episodes.calls import Calls, Exchange
from grpo.episodes.chat_api import ChatRequest, RefusalError, completion
from grpo.episodes.codec import LONGEST_TOKEN
from grpo.episodes.conversation import Conversations
from grpo.episodes.endpoint import Call, Endpoint, Session
from grpo.episodes.rollout import Draw, Driver, FinishReason, Rollout, timed
from grpo.types import Turn
from rewards.environments.records import Result, Start
from rewards.forms import as_number
from rewards.pool import Process
from rewards.records import ENVIRONMENT, ProcessLostError
from rollout_workers.types import Request, Sampling

PATIENCE = 3  # how many turns may be drawn for each that is allowed, where the agent hangs up before it has them


class AgentEpisode:
    def __init__(
        self,
        endpoint: Endpoint,
        conversations: Conversations,
        problem: Problem,
        sampling: Sampling,
        max_length: int,
        rollout: Rollout,
    ) -> None:
        assert problem.layout.environment
        self.endpoint, self.problem, self.sampling, self.rollout = endpoint, problem, sampling, rollout
        self.environment, self.settings = problem.layout.environment, problem.layout.environment.settings
        self.max_length = min(max_length, self.settings.max_context_tokens or max_length)
        self.calls = Calls(conversations, problem, sampling.stop_token_ids)
        self.asked: Exchange | None = None  # the call that is being answered
        self.times_asked, self.answered, self.drawn = Counter[bytes](), 0, 0
        self.bound: FinishReason | None = None  # what its latest call has run into, if that was refused for it
        self.seconds_left = self.settings.timeout
        self.whole, self.cut_off = set[str](), set[str]()  # the replies' texts

    def play(self, group_seed: int, seed: int) -> Driver:
        problem, rollout, process = self.problem, self.rollout, list[Process]()
        rollout.messages, rollout.opening_length = self.calls.row, len(self.calls.row)
        messages = CallStyle(json_text=True, ids=True).apply(self.calls.row)  # which is OpenAI's form
        start = Start(messages, problem.content, problem.answer, problem.columns, group_seed, seed)
        with self.endpoint.session() as session:
            try:
                # The call itself keeps the process, so that it is closed even if the episode is given up meanwhile.
                address = self.endpoint.url, session.key
                yield timed(rollout, lambda: process.append(self.environment.start_agent(start, *address)))
                while isinstance(event := (yield timed(rollout, lambda: self._next(process[0], session))), Call):
                    yield from self._serve(event, seed)
                self._take_result(event)
            except ProcessLostError as lost:
                self._take_loss(lost)
            finally:
                for each in process:
                    each.close()
        rollout.calls = self.calls.for_logs()

    def _next(self, process: Process, session: Session) -> Call | Result:
        """Blocks. Calls that are refused or withdrawn do not give the agent more time."""
        while True:
            start, ready = time.monotonic(), process.wait(max(self.seconds_left, 0), session.bell)
            if ready != [session.bell] or self.seconds_left < 0:
                fields = process.receive(0)
                process.close()
                return Result(**fields)
            self.seconds_left -= time.monotonic() - start
            if not (call := session.take()).delivered.done():
                return call

    def _serve(self, call: Call, seed: int) -> Generator[Any, Any, None]:
        request, rollout = call.request, self.rollout
        try:
            asked = self._admit(request)
        except RefusalError as refusal:
            call.answer(refusal)
            return
        context = asked.conversation.context
        room, own_limit = self.max_length - len(context), request.max_tokens or math.inf
        limit, stop = int(min(room, self.sampling.max_new_tokens, own_limit)), (*self.sampling.stop, *request.stop)
        # Calls that are made at once arrive in any order, so that must not decide the seed.
        what = context.tobytes() + repr((request.choices, limit, stop)).encode()
        seed = derive_seed(seed, "call", what, self.times_asked[what])
        self.drawn += 1
        sampling = replace(self.sampling, samples=request.choices, max_new_tokens=limit, stop=stop)
        samples = yield Draw(Request(context, seed), sampling)
        replies = [self.calls.answer(asked, sample, request.stop, request.may_call) for sample in samples]
        shown = [(reply.messages[-1], sample.finished) for reply, sample in zip(replies, samples, strict=True)]
        written = sum(len(sample.token_ids) for sample in samples)
        call.answer(completion(request, f"{seed:x}", shown, len(context), written))
        if not (yield call.delivered.result):  # its client may ask again, and then gets the same
            return
        self.times_asked[what] += 1
        self.answered, self.bound, self.seconds_left = self.answered + 1, None, self.settings.timeout
        self.calls.replies += replies
        for reply, sample in zip(replies, samples, strict=True):
            rollout.add_turn(Turn(context, sample))
            rollout.tool_calls += len(reply.messages[-1].get("tool_calls", []))
            is_whole = sample.finished or limit == own_limit  # the agent's own limit is part of its way of working
            (self.whole if is_whole else self.cut_off).add(reply.messages[-1]["content"].strip())
        rollout.messages, rollout.opening_length = replies[-1].conversation.messages, asked.opening_length
        rollout.finish_reason = "stop" if is_whole else "max_context" if limit == room else "length"

    def _admit(self, request: ChatRequest) -> Exchange:
        """Raises RefusalError."""
        self._note_overrides(request)
        if self.answered >= (most := self.settings.max_turns) or self.drawn >= PATIENCE * most:
            self.bound = "max_turns"
            raise RefusalError(f"An episode may make {most} calls (environment.max_turns).", "max_turns_exceeded")
        tokens = len(json.dumps([request.messages, request.tools], ensure_ascii=False)) // LONGEST_TOKEN
        if tokens < self.max_length:  # or else it is not worth encoding
            try:
                self.asked = self.calls.ask(request.messages, request.tools)
            except Exception as error:  # a chat template fails in its own way on what it does not expect
                raise RefusalError(
                    f"The messages or tools cannot be laid out: {error}", "invalid_value", "messages"
                ) from None
            if (tokens := len(self.asked.conversation.context)) < self.max_length:
                return self.asked
        self.bound = "max_context"
        raise RefusalError(
            f"This model's maximum context length is {self.max_length} tokens. However, your messages resulted in "
            f"{tokens} tokens. Please reduce the length of the messages, or raise environment.max_context_tokens.",
            "context_length_exceeded",
            "messages",
        )

    def _note_overrides(self, request: ChatRequest) -> None:
        """The learner must know the distribution that each token was drawn from, so only the config decides that."""
        own = {key: getattr(self.sampling, key) for key in ("temperature", "top_p", "top_k")}
        for key in (key for key, value in request.others.items() if value != own.get(key)):
            instead = f"the config's {key} is used" if key in own else "it has no effect here"
            self.endpoint.note(key[:100], f"the agent's calls set {key[:100]}, and {instead}.")
        if (request.max_tokens or 0) > (most := self.sampling.max_new_tokens):
            self.endpoint.note(
                "max_tokens", f"the agent's max_tokens is lowered to the config's max_new_tokens, {most}."
            )

    def _take_result(self, result: Result) -> None:
        rollout = self.rollout
        if not rollout.turns:
            raise ProcessLostError("value", "It ended without a reply from the model.")
        result = result if result.line is None else self._read_line(result.line)
        if result.reward is None and self._needs_reward and not self.bound:
            raise ProcessLostError("value", "It returned no number, and the config has no `rewards` to score a text.")
        rollout.returned, rollout.extras = result.completion, result.extras
        if result.completion is None:
            rollout.finish_reason = self.bound or rollout.finish_reason
        elif result.completion.strip() in self.cut_off - self.whole:
            rollout.finish_reason = "length" if rollout.finish_reason == "stop" else rollout.finish_reason
        elif self.whole:  # it need not come from the last reply, as after a vote
            rollout.finish_reason = "stop"
        if result.reward is not None:
            if not (self._needs_reward or self.environment.description.gives_reward or self.settings.command):
                advice = "If that is an answer for the `rewards`, return it as a text. Else annotate it `-> float`."
                self.endpoint.note("a number", f"the agent returns a number, which is added to the reward. {advice}")
            rollout.rewards.append(result.reward)
        elif self.bound:
            self._end_unfinished()

    def _take_loss(self, lost: ProcessLostError) -> None:
        """An agent that raises when it is refused at a bound has only met that bound."""
        if self.bound and self.rollout.turns and lost.failure in ("exception", "crash"):
            self.rollout.finish_reason = self.bound
            self._end_unfinished()
        else:
            self.rollout.finish_reason, self.rollout.lost = "failed", lost

    def _end_unfinished(self) -> None:
        self.rollout.lacks_reward = True
        self.rollout.rewards += [0.0] if self._needs_reward or self.environment.description.gives_reward else []

    @property
    def _needs_reward(self) -> bool:
        return self.problem.layout.is_rewarded and self.problem.layout.rewards == (ENVIRONMENT,)

    def _read_line(self, line: str) -> Result:
        """A program often prints what the model has said, and the model must not be able to name its own reward."""
        value: Any = line if line.strip() else None
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(line)
        if isinstance(value, dict) and "reward" in value:
            if any(re.search(r"""reward["']?\s*:""", text) for text in self.whole | self.cut_off):
                raise ProcessLostError("value", "It printed a reward, and the model had written one too.")
            if len(value) > 1 or as_number(value["reward"]) is None:
                raise ProcessLostError("value", f'It printed {line[:100]}, and not {{"reward": NUMBER}}.')
            return Result(reward=as_number(value["reward"]))
        if isinstance(value, int | float) and self._needs_reward:
            return Result(reward=as_number(value))
        if isinstance(value, int | float):
            advice = 'For a reward beside those, print {"reward": NUMBER}.'
            self.endpoint.note("a number", f"a number that the agent prints is a text for the `rewards`. {advice}")
        return Result(completion=value if value is None or isinstance(value, str) else line)
