"""Gives worked examples the opening that an episode on their row has, by running the environment's `reset`."""

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

from grpo.config.data import DataSettings
from grpo.data.columns import Messages
from grpo.data.problems import Problem, texts
from grpo.data.prompts import PromptEncoder
from grpo.data.worked import OPENING_COLUMN, Worked, without_template
from grpo.errors import InputError
from rewards.environments.records import Start
from rewards.records import ProcessLostError, find_column

SEEDS, LEAST_SEEDS = 16, 2  # for a table, and for each row. Two draws from a few tasks may well be the same.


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
        if bare := self._without_addition(problem, opening):
            problem, opening = bare, self._reset(bare, 0)
        return replace(example, problem=problem, opening=opening)

    def _without_addition(self, problem: Problem, opening: Messages) -> Problem | None:
        """A logged chat has the environment's text around its prompt already, and must not get it twice."""
        content, shown = problem.content, texts(self.encoder.messages(problem))[-1]
        before, found, after = texts(opening)[-1].partition(shown) if shown else ("", "", "")
        if not (found and (added := (before + after).strip())):
            return None
        text = texts(content)[-1]
        if text.strip() == added:  # the environment sets the whole task
            text = ""
        elif text.startswith(before) and text.rstrip().endswith(after.rstrip()):
            text = text.rstrip().removeprefix(before).removesuffix(after.rstrip())
        else:
            return None
        content = [*content[:-1], content[-1] | {"content": text}] if isinstance(content, list) else text
        return replace(problem, content=without_template(content, problem.layout.source))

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


def _unknown(problem: Problem, cause: str, detail: str = "") -> InputError:
    return InputError(
        f"{problem.origin}: the prompt that the model would read in RL is not known, as {cause}. Change that, or give "
        "each example as `messages` that hold all that the model reads, with the number of them before its first turn "
        f"as `{OPENING_COLUMN}`.\n{detail}".strip()
    )
