"""The rewards of control runs, which never look at the answer.

What a model gains from a control is not owed to being told right from wrong.
"""

import math
import random
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Final, Literal

from rewards.builtin.conclusion import question_of
from rewards.builtin.final_answer import final_answer
from rewards.builtin.multiple_choice import MultipleChoice
from rewards.builtin.text import Regex
from rewards.records import ENVIRONMENT, RewardInput, Score
from rewards.settings import RewardSettings

RewardControl = Literal["random", "format"]
Control = Literal["random", "format", "shuffled-images"]
SHUFFLED: Final = "shuffled-images"  # it keeps the rewards, and changes the prompts
LABEL = "control"
ANSWER_BLIND = ("format", "length", "repetition")  # built-ins that never look at the answer


def under_control(
    control: RewardControl, rewards: Mapping[str, RewardSettings], sample: RewardInput, score: Score
) -> Score:
    """The score with the control's reward as its total. The real rewards stay among its parts, to be logged."""
    if control == "random":
        total = float(random.Random(f"{LABEL} {sample.seed}").random() < 0.5)
    elif score.parts.keys() == {ENVIRONMENT} and ENVIRONMENT not in rewards:
        total = float(sample.finished and not sample.lost and bool(sample.completion.strip()))
    else:
        sample = replace(sample, finished=False) if sample.lost else sample
        # An environment may look at the answer, so its part is left out.
        # A reward that failed, perhaps by hanging, is not run again here, where there is no deadline.
        broken = score.failures.keys() - score.excused
        labels = (label for label in score.parts if label in rewards and label not in broken)
        total = math.fsum(
            rewards[name].weight * _format_reward(rewards[name], sample, score.parts[name]) for name in labels
        )
    return replace(score, total=total, parts=score.parts | {LABEL: total}, ranks_last=False)


def of_unknown_form(rewards: Iterable[RewardSettings]) -> list[str]:
    """The labels of the rewards for which the format control can only ask that a sample is finished and not blank."""
    known = (*ANSWER_BLIND, "regex", "math", "multiple_choice")
    return [reward.title for reward in rewards if reward.weight > 0 and reward.name not in known]


def _format_reward(reward: RewardSettings, sample: RewardInput, value: float | None) -> float:
    """What the reward would pay if any answer in the right form were right."""
    settings, name = reward.arguments(), reward.name if reward.implementation else None
    if name in ANSWER_BLIND or (name == "regex" and not settings["compare"]):
        return value or 0.0
    if not sample.finished or reward.weight < 0:  # a penalty must not fall on good form
        return 0.0
    if name == "math":
        text, question = sample.without_reasoning, question_of(sample.prompt)
        return float(any(final_answer(text, numeric, question, settings["require_box"]) for numeric in (True, False)))
    if name == "multiple_choice":
        return float(MultipleChoice(**settings).chosen(sample.without_reasoning, sample.prompt) is not None)
    if name == "regex":
        matches = Regex(settings["pattern"], settings["full_match"], compare=False, ignore_case=settings["ignore_case"])
        return float(matches(sample.completion))
    return float(bool(sample.completion.strip()))
