"""The part of `grpo check` that plays a made-up episode in one source's environment, without an engine."""

import contextlib
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

from grpo.commands import synthetic
from grpo.commands.reward_check import Finding, Played, with_counts
from grpo.data.call_style import as_message
from grpo.data.loading import PromptSet
from grpo.episodes.conversation import Conversation, Conversations, Dialect
from grpo.episodes.gallery import take_images, with_own_pictures
from grpo.episodes.player import no_room_for_a_turn
from grpo.errors import InputError, logger
from grpo.types import Trajectory
from rewards.environments.pool import EpisodeProcess
from rewards.environments.records import TAKEN_FOR_TRL, Start, ToolCall
from rewards.environments.settings import EnvironmentSettings
from rewards.reasoning import FINAL_CHANNEL
from rewards.records import ProcessLostError
from rewards.scorer import Scorer

TRAINED = "⟦{}⟧"
ACTION = "Let me try 5."
ARGUMENTS: dict[str, Any] = {"string": "1 + 1", "integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


class EpisodeCheck:
    """Plays the source's first prompt when it is made: a tool call or an action, and then a final turn."""

    def __init__(
        self, share: PromptSet, scorer: Scorer, conversations: Conversations, stops: Sequence[int], max_length: int
    ) -> None:
        self.share, self.conversations, self.encoder, self.stops = share, conversations, conversations.encoder, stops
        self.problem = problem = share.prompts[0].problem
        assert problem.layout.environment
        self.environment = problem.layout.environment
        self.settings, self.description = self.environment.settings, self.environment.description
        self.contexts: list[str] = []  # a new one begins wherever the template rewrites what came before
        self.rewards: list[float] = []
        self.findings: list[Finding] = []
        self.played: Played | None = None  # it stays None if the episode is lost
        self._so_far: list[int] = []
        self._last_turn, self._max_length = "", min(max_length, self.settings.max_context_tokens or max_length)
        tools = {_function(schema)["name"] for schema in self.description.tools}
        if self.description.form == "trl" and self.settings.form == "auto" and "step" in tools:
            logger.warning(f"`step` is offered to the model as a tool. {TAKEN_FOR_TRL}")
        try:
            start = Start(self.encoder.messages(problem), problem.content, problem.answer, problem.columns, 0, 0)
            episode = self.environment.start(start)
        except ProcessLostError as lost:
            raise InputError(
                f"The environment cannot start on {problem.origin}: {cause_of(lost, self.settings)}"
            ) from None
        try:
            with contextlib.closing(episode):
                self._play(episode)
                ending = episode.finish(snapshot="environment" in scorer.costly_fields(problem.layout.rewards))
        except ProcessLostError as lost:
            detail = (
                f"A model may write {self._last_turn!r} too, and then this happens: {cause_of(lost, self.settings)}"
            )
            self.findings.append(Finding(f"the environment lost a made-up episode ({lost.failure})", detail))
        else:
            self.rewards += [] if ending.reward is None else [ending.reward]
            self.played = Played(episode.opening, ending.snapshot)

    def report(self) -> list[str]:
        names = ", ".join(_function(schema)["name"] for schema in self.description.tools) or "none"
        lines = [
            f"\nThe environment of {self.share.source.title}: {self.description.form} form, at most "
            f"{self.settings.max_turns} turns, tools: {names}",
            f"A made-up episode, as the model reads it. Only what is in {TRAINED.format('brackets')} is trained on:",
        ]
        for number, context in enumerate(self.contexts):
            lines += ["The chat template rewrites earlier turns, so the next is sampled after this:"] if number else []
            lines += [f"  | {line}" for line in with_counts(context).split("\n")]
        if not self.played:
            return [*lines, "The episode was lost there, so the rewards were not tried."]
        reward = f"{sum(self.rewards):.3g}, at weight {self.settings.weight:g}" if self.rewards else "none"
        return [*lines, f"The environment's reward: {reward}"]

    def _play(self, episode: EpisodeProcess) -> None:
        problem = with_own_pictures(self.problem)
        conversation = self.conversations.start(
            problem, take_images(self.encoder, problem, episode.opening), self.stops
        )
        if len(conversation.context) >= self._max_length:
            raise InputError(
                f"The environment on {self.problem.origin}: {no_room_for_a_turn(len(conversation.context))}"
            )
        call, dialect = made_up_call(self.description.tools, self.share), self.conversations.dialect(self.problem)
        turns = [as_written(dialect, call, ACTION, self.stops)]
        turns.append(as_written(dialect, None, final_answer(self.share), self.stops))
        for number, (text, stop) in enumerate(turns[: self.settings.max_turns], start=1):
            action = conversation.add_turn(self._take_turn(conversation, text, stop), finished=True)
            if call and number == 1 and [each.name for each in action.calls if not each.error] != [call.name]:
                fix = "Check environment.tool_format. `plain` works with any chat template."
                self.findings.append(Finding("a made-up tool call was not understood", f"It was {text!r}. {fix}"))
            reply = episode.act(action)
            self.rewards += [] if reply.reward is None else [reply.reward]
            if reply.tool_errors:  # it may be the made-up arguments' fault, so it is no finding
                logger.warning(f"the made-up call {text!r} gave a tool error, which the episode below shows.")
            if reply.done or number == self.settings.max_turns:
                return
            conversation.add_replies(
                take_images(self.encoder, problem, reply.messages), self.settings.max_observation_tokens
            )

    def _take_turn(self, conversation: Conversation, text: str, stop: list[int]) -> list[int]:
        """Returns the ids that stand for sampled ones, and adds them to the report with what the model read first."""
        context = conversation.context.tolist()
        if synthetic.is_opened(self._decode(context)):
            text = f"{synthetic.THOUGHT}\n</think>\n\n{text}"
        ids = [*self.encoder.tokenizer.encode(text, add_special_tokens=False, verbose=False), *stop]
        if not self.contexts or context[: len(self._so_far)] != self._so_far:
            self.contexts.append("")
            self._so_far = []
        self.contexts[-1] += self._decode(context[len(self._so_far) :]) + TRAINED.format(self._decode(ids))
        self._so_far, self._last_turn = context + ids, text
        return ids

    def _decode(self, ids: list[int]) -> str:
        return self.encoder.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def made_up_call(tools: list[dict[str, Any]], share: PromptSet) -> ToolCall | None:
    """A few-shot example's call if there is one, and otherwise one of the first tool."""
    if not tools:
        return None
    for example in share.source.examples or []:
        if example.calls:
            return ToolCall(example.calls[0].name, example.calls[0].arguments)
    function = _function(tools[0])
    return ToolCall(function["name"], dict(_made_up_arguments(function.get("parameters") or {})))


def as_written(dialect: Dialect, call: ToolCall | None, text: str, stops: Sequence[int]) -> tuple[str, list[int]]:
    """A turn of that call or else of that text, as the chat template writes it, and its stop token."""
    written, end = dialect.write_call(as_message("", [call]) if call else as_message(text, []))
    stop = [token for token in stops if end.startswith(dialect.codec.decode([token]))] or list(stops)
    return written if call or written.startswith(FINAL_CHANNEL) else text, stop[:1]


def final_answer(share: PromptSet) -> str:
    gold = synthetic.Golds(share.prompts[:1], []).final(share.prompts[0].problem.answer)
    return f"The answer is {textwrap.shorten(gold, 200) or 1}."


def cause_of(lost: ProcessLostError, settings: EnvironmentSettings) -> str:
    limits = {
        "timeout": f"it timed out after {settings.timeout:g} s (its `timeout`).",
        "memory": f"it ran out of memory at {settings.memory_gib:g} GiB (its `memory_gib`).",
    }
    return limits.get(lost.failure, lost.detail)


def bracketed(trajectory: Trajectory, tokenizer: Any) -> Iterator[str]:
    """Each branch's text, with the tokens that are trained on marked."""
    for branch in trajectory.branches:
        trained = set(map(int, branch.sampled_positions))
        marked = [(place in trained, token) for place, token in enumerate(branch.token_ids.tolist())]
        runs = ((is_trained, [token for _, token in run]) for is_trained, run in groupby(marked, lambda each: each[0]))
        texts = ((is_trained, tokenizer.decode(ids, clean_up_tokenization_spaces=False)) for is_trained, ids in runs)
        yield "".join(TRAINED.format(text) if is_trained else text for is_trained, text in texts)


def _function(schema: dict[str, Any]) -> dict[str, Any]:
    return schema.get("function", schema)


def _made_up_arguments(parameters: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, schema in (parameters.get("properties") or {}).items():
        if name in (parameters.get("required") or ()):
            schema = schema if isinstance(schema, dict) else {}
            kind = schema.get("type")
            yield name, (schema.get("enum") or [ARGUMENTS.get(str(kind[0] if isinstance(kind, list) else kind), 1)])[0]
