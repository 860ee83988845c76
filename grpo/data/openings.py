"""Gives worked examples the opening that an episode on their row has, by running the environment's `reset`."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from itertools import pairwise

from grpo.config.data import DataSettings
from grpo.data.columns import Messages
from grpo.data.problems import Problem, texts
from grpo.data.prompts import PromptEncoder
from grpo.data.worked import OPENING_COLUMN, Worked, without_template
from grpo.errors import InputError
from rewards.environments.records import Start
from rewards.records import ProcessLostError, find_column

SEEDS, LEAST_SEEDS = 16, 2  # for a table, and for each row. Two draws from a few tasks may well be the same.
SEEMS_ADDED = "its prompt seems to hold the text of the environment's `reset` already"
WORD = re.compile(r"\s*(?:\w+|\S)")


@dataclass(frozen=True)
class Openings:
    encoder: PromptEncoder
    data: DataSettings
    prompts_are_chats: bool  # in RL, which decides the form in which `reset` gets an example's

    def added_to(self, examples: Sequence[Worked]) -> list[Worked]:
        """Takes one table's examples, and refuses them if their openings cannot be known."""
        if not (lacking := [example for example in examples if example.rest and not example.opening]):
            return list(examples)
        first, sources = lacking[0].problem, self.data.sources(False) or self.data.sources(True)
        own, played = [source.environment for source in sources], first.layout.environment
        if any(each and each.may_set_the_task and own.count(each) < len(own) for each in own):
            raise _unknown(first, "the sources of the prompts differ in their environments")
        if not (played and played.settings.may_set_the_task):
            return list(examples)
        if played.settings.is_agent:
            raise _unknown(first, "the agent writes its own prompts")
        for name in played.description.needs:
            if not (first.layout.answer_field if name == "answer" else find_column(name, first.layout.columns)):
                raise _unknown(first, f"the environment's `reset` needs the column {name!r}")
        seeds = max(LEAST_SEEDS, SEEDS // len(lacking))
        with ThreadPoolExecutor(min(played.settings.max_concurrent, os.cpu_count() or 1)) as threads:
            opened = dict(zip(lacking, threads.map(lambda each: self._opened(each, seeds), lacking), strict=True))
        return [opened.get(example, example) for example in examples]

    def _opened(self, example: Worked, seeds: int) -> Worked:
        opening = self._reset(problem := example.problem, 0)
        if any(self._reset(problem, seed) != opening for seed in range(1, seeds)):
            raise _unknown(problem, "the environment's `reset` draws another at each call")
        text, (before, after) = texts(problem.content)[-1], self._addition(problem, opening)
        if (bare := _without(text, before, after)) is not None:
            problem = _with_text(problem, bare)
            opening = self._reset(problem, 0)
        elif (guess := _without_alike(text, before, after)) is not None:
            problem, opening = self._without_guess(problem, opening, guess)
        elif not (before or after) and _repeats(texts(opening)[-1], texts(self.encoder.messages(problem))[-1]):
            raise _unknown(problem, SEEMS_ADDED)
        return replace(example, problem=problem, opening=opening)

    def _without_guess(self, problem: Problem, opening: Messages, guess: str) -> tuple[Problem, Messages]:
        """For a prompt that resembles the addition, which may depend on the prompt. `guess` is the rest of it."""
        try:
            theirs = self._reset(other := _with_text(problem, guess), 0)
        except InputError:  # `reset` takes the whole prompt and not that part, so the part was no prompt
            return problem, opening
        if texts(theirs)[-1].strip() == texts(problem.content)[-1].strip():
            return other, theirs
        if "".join(self._addition(other, theirs)).split() != "".join(self._addition(problem, opening)).split():
            raise _unknown(problem, SEEMS_ADDED)
        return problem, opening

    def _addition(self, problem: Problem, opening: Messages) -> tuple[str, str]:
        """What `reset` has put before and after the prompt. A logged chat has it, and must not get it twice."""
        shown = texts(self.encoder.messages(problem))[-1].strip()
        before, found, after = texts(opening)[-1].partition(shown) if shown else ("", "", "")
        return (before.lstrip(), after.rstrip()) if found else ("", "")

    def _reset(self, problem: Problem, seed: int) -> Messages:
        assert problem.layout.environment
        prompt, messages = problem.content, self.encoder.messages(problem)
        if self.prompts_are_chats and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        elif not self.prompts_are_chats and isinstance(prompt, list):
            asked = [message for message in prompt if message["role"] != "system"]
            prompt = asked[0]["content"] if len(asked) == 1 else prompt
        try:
            episode = problem.layout.environment.start(
                Start(messages, prompt, problem.answer, problem.columns, seed, seed)
            )
        except ProcessLostError as lost:
            raise _unknown(problem, f"the environment's `reset` failed ({lost.failure})", lost.detail) from lost
        with contextlib.suppress(ProcessLostError):  # its reward may count on a turn
            episode.finish(snapshot=False)  # so that it gives back what it holds
        return episode.opening


def _without(text: str, before: str, after: str) -> str | None:
    if not (added := (before + after).strip()):
        return None
    if text.strip() == added:  # the environment sets the whole task
        return ""
    text = text.strip() if before else text.rstrip()
    return text.removeprefix(before).removesuffix(after) if text.startswith(before) and text.endswith(after) else None


def _without_alike(text: str, before: str, after: str) -> str | None:
    """Without as many words at each end as the addition has, if half of them are the same."""
    words, first, last = (WORD.findall(each) for each in (text, before, after))
    start, stop = len(first), len(words) - len(last)
    ends, added = ([word.strip() for word in each] for each in (words[:start] + words[stop:], first + last))
    is_alike = added and start < stop and SequenceMatcher(None, ends, added, autojunk=False).ratio() >= 0.5
    return "".join(words[start:stop]).strip() if is_alike else None


def _repeats(rewritten: str, prompt: str) -> bool:
    """Whether half of what a `reset` that rewrites the prompt has added to it was there before."""
    new, old = (re.findall(r"\w+", text.casefold()) for text in (rewritten, prompt))
    after, before = (Counter(pairwise(words)) for words in (new, old))
    added = after - before
    return bool(added) and (added & before).total() >= added.total() / 2


def _with_text(problem: Problem, text: str) -> Problem:
    content = problem.content
    content = [*content[:-1], content[-1] | {"content": text}] if isinstance(content, list) else text
    return replace(problem, content=without_template(content, problem.layout.source))


def _unknown(problem: Problem, cause: str, detail: str = "") -> InputError:
    return InputError(
        f"{problem.origin}: the prompt that the model would read in RL is not known, as {cause}. Change that, or give "
        "each example as `messages` that hold all that the model reads, with the number of them before its first turn "
        f"as `{OPENING_COLUMN}`.\n{detail}".strip()
    )
