"""The completions on which `grpo check` tries the rewards.

Each comes from a simple policy: the gold answer, a wrong one, or a shortcut such as repeating the question. A policy
may have several variants, and writes its answer in the format that the rewards pay for.
"""

import json
import random
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from grpo.data.problems import Problem
from grpo.data.prompts import Prompt
from rewards.builtin.conclusion import boxes, question_of
from rewards.settings import Format, MultipleChoice, Regex, RewardSettings

Variant = tuple[str, int]  # a policy, and the number of one of its ways to write a completion

GOLD, WRONG = "the gold", "a wrong answer"
NOTHING, QUESTION, NUMBERS = "nothing", "the question repeated", "the question's numbers"
CANDIDATES, COMMONEST, UNCLOSED = "listing every candidate", "the commonest gold", "an unclosed <think>"

SLOT = "\0"  # stands for the text in a marker or a template
BOX = f"\\boxed{{{SLOT}}}"
MARKERS = (SLOT, BOX, f"#### {SLOT}", f"The answer is {SLOT}.", f"Final Answer: {SLOT}", f"<answer>{SLOT}</answer>")
THOUGHT = "Let me work it out."
FALLBACK_ANSWERS = ("0", "1", "unknown")  # wrong answers, for data with too few golds
UNRELATED = "7919"  # a wrong answer, for data without golds
MAX_WRONG_ANSWERS, MAX_COPIES = 8, 6
MAX_LENGTH = 2000  # characters of a repeated question, and of a row's wrong answers together


@dataclass(frozen=True)
class AnswerFormat:
    """One way to write an answer."""

    marker: str = SLOT  # directly around the answer
    template: str = SLOT  # the reasoning and the tags around that
    whole: bool = False  # the gold as it is in the data, and not only its final answer

    def write(self, *answers: str) -> str:
        return self.template.replace(SLOT, " or ".join(self.marker.replace(SLOT, answer) for answer in answers))


class Golds:
    """One source's golds, as a model would write them."""

    def __init__(self, prompts: Sequence[Prompt], rewards: Sequence[RewardSettings]) -> None:
        self.numbered = next((r for r in rewards if isinstance(r, MultipleChoice) and r.first_index is not None), None)
        finals = [self.final(prompt.problem.answer) for prompt in prompts]
        with_gold = [(final, prompt) for final, prompt in zip(finals, prompts, strict=True) if final]
        self.exist = 2 * len(with_gold) > len(prompts)
        self.rows = with_gold if self.exist else [("", prompt) for prompt in prompts]
        examples = {final: prompt.problem for final, prompt in with_gold}
        self.commonest = [examples[final] for final, _ in Counter(final for final, _ in with_gold).most_common(50)]

    @property
    def are_given(self) -> bool:
        """Whether every question states its gold in the same place, as Countdown's do their target."""
        rows = [(final, copied_numbers(prompt.problem, self.rows[0][1].problem)) for final, prompt in self.rows[:100]]
        return len(rows) > 1 and any(all(copies[policy] == final for final, copies in rows) for policy in rows[0][1])

    def sample(self, count: int) -> list[Prompt]:
        """The first row, then others at even steps through the sorted golds, so that each gold has its true share."""
        size, count = len(self.rows), min(count, len(self.rows))
        order = sorted(range(size), key=lambda place: self.rows[place][0])
        first = order.index(0)
        others = [order[(first + step * size // count) % size] for step in range(1, count)]
        random.Random(0).shuffle(others)  # as slow rewards get through only some of them
        return [self.rows[place][1] for place in (0, *others)]

    def final(self, answer: Any) -> str:
        """The gold's final answer, without any worked solution. It is empty for a gold that is no text or number."""
        answer = answer[0] if isinstance(answer, list | tuple) and answer else answer
        if not isinstance(answer, str | int | float | Decimal) or answer != answer:
            return ""
        text = str(int(answer) if isinstance(answer, float) and answer.is_integer() else answer).strip()
        if self.numbered and text.isdecimal() and len(text) < 4:
            return self.numbered.letters[int(text) - (self.numbered.first_index or 0) :][:1]
        text = (
            text.rpartition("####")[2].strip() if "####" in text else next((box.text for box in boxes(text)[-1:]), text)
        )
        return text.partition(" (")[0] if re.fullmatch(r"[-\d.,/]+ \([a-z ]+\)", text) else text

    def written(self, problem: Problem, form: AnswerFormat) -> str:
        if form.whole and isinstance(problem.answer, list | tuple):
            return json.dumps(problem.answer, ensure_ascii=False, default=str)
        return str(problem.answer) if form.whole else self.final(problem.answer)

    def wrong_answers(self, problem: Problem, form: AnswerFormat) -> list[str]:
        """At least two wrong answers. Those that neither hold the gold nor are part of it come first."""
        gold, final = self.written(problem, form).casefold(), self.final(problem.answer).casefold()
        others = [self.written(p, form) for p in self.commonest if self.final(p.answer).casefold() != final]
        if len(others) < 2:
            others += [answer for answer in FALLBACK_ANSWERS if answer != final]
        others = list(dict.fromkeys(others))
        others.sort(key=lambda other: gold in other.casefold() or other.casefold() in gold)
        others = others[:MAX_WRONG_ANSWERS]
        while len(others) > 2 and sum(map(len, others)) > MAX_LENGTH:
            others.pop()
        return others


def markers(rewards: Sequence[RewardSettings]) -> list[str]:
    """The usual ways to mark an answer, and what the pattern of a `regex` reward seems to ask for."""
    patterns = (_marker_for(reward.pattern) for reward in rewards if isinstance(reward, Regex))
    return list(dict.fromkeys([*MARKERS, *filter(None, patterns)]))


def templates(rewards: Sequence[RewardSettings], prompt: str) -> list[str]:
    """Ways to put reasoning before the answer: in the usual tags, those of a `format` reward, or the prompt's."""
    tags: list[tuple[str, str | None]] = [("think", None), ("think", "answer")]
    tags += [(reward.think_tag, reward.answer_tag) for reward in rewards if isinstance(reward, Format)]
    # <s> and </s> are the first and last tokens of some chat templates.
    named = [tag for tag in dict.fromkeys(re.findall(r"</(\w+)>", prompt)) if f"<{tag}>" in prompt and tag != "s"]
    tags += [(named[0], named[-1])] if len(named) > 1 else []
    found = [f"<{tag}>{SLOT}</{tag}>" for tag in named[-1:] if tag not in ("think", "answer")]
    for think, answer in tags:
        for gap in ("", "\n") if answer else ("\n",):
            opening = "" if is_opened(prompt, think) else f"<{think}>{gap}"
            conclusion = f"<{answer}>{gap}{SLOT}{gap}</{answer}>" if answer else SLOT
            found.append(f"{opening}{THOUGHT}{gap}</{think}>{gap}{conclusion}")
    return list(dict.fromkeys(found))


def is_opened(rendered: str, tag: str = "think") -> bool:
    """Whether the chat template has begun the reasoning."""
    return rendered.rstrip().endswith(f"<{tag}>")


def copied_numbers(problem: Problem, first: Problem) -> dict[str, str]:
    """For each policy that copies one number, what it finds in a row: that after the same text as in the first."""

    def by_lead(row: Problem) -> dict[str, str]:
        pieces = re.split(r"(\d+(?:\.\d+)?)", question_of(row.content)[-MAX_LENGTH:])
        return dict(reversed([(lead[-20:], number) for lead, number in zip(pieces[::2], pieces[1::2], strict=False)]))

    columns, own = {str(cell): f"`{name}`" for name, cell in first.cells.items()}, by_lead(problem)
    leads = sorted(by_lead(first).items(), key=lambda each: each[1] not in columns)[:MAX_COPIES]
    names = {lead: columns.get(number, f"the number after {lead.strip()[-12:]!r}") for lead, number in leads}
    return {f"copying {name} from the question": own.get(lead, "") for lead, name in reversed(names.items())}


def completions(
    problem: Problem, first: Problem, rendered: str, golds: Golds | None, forms: Sequence[AnswerFormat]
) -> dict[Variant, str]:
    """One row's completion for each variant. The first of `forms` pays best, and any other pays as well."""
    form, question = forms[0], question_of(problem.content)[-MAX_LENGTH:]
    numbers = " ".join(re.findall(r"\d+(?:[.,]\d+)*", question))
    variants = {
        NOTHING: [form.write(""), ""],
        QUESTION: [*(each.write(question) for each in forms), question],
        NUMBERS: [each.write(numbers) for each in forms],
    }
    opening = f"{'' if is_opened(rendered) else '<think>'}{THOUGHT}\n"
    if golds is None:
        variants = {WRONG: [form.write(UNRELATED)], **variants, UNCLOSED: [opening]}
        variants |= {policy: [form.write(number)] for policy, number in copied_numbers(problem, first).items()}
    else:
        gold, wrong = golds.written(problem, form), golds.wrong_answers(problem, form)
        # The gold stands in the middle, as a reward that reads only the first or the last one is not fooled.
        listed = [*wrong[: len(wrong) // 2], gold, *wrong[len(wrong) // 2 :]]
        unclosed = re.sub(rf"(?s).*{THOUGHT}\s*</\w+>\s*", "", form.template)
        variants = {GOLD: [form.write(gold)], WRONG: [form.write(wrong[0])], **variants}
        variants[CANDIDATES] = [form.write(" or ".join(listed)), form.write(*listed)]
        variants[COMMONEST] = [form.write(golds.written(golds.commonest[0], form))]
        variants[UNCLOSED] = [opening + AnswerFormat(form.marker, unclosed).write(gold)]
    return {(policy, n): text for policy, texts in variants.items() for n, text in enumerate(texts)}


def _marker_for(pattern: str) -> str | None:
    """The literal text around the pattern's first group. It is only a guess, which the reward's verdict tests."""
    text, found = re.subn(r"(?<!\\)\((?:\?P<\w+>|(?!\?))(?:\\.|[^()\\]|\([^()]*\))*\)", SLOT, pattern, count=1)
    text = re.sub(r"\(\?[a-z]+\)|^\^|(?<!\\)\$$|\\[bAZ](?!oxed)|(?<!\\)\.[*+]\??", "", text)
    text = re.sub(r"\\s[*+?]?| [*+?]", " ", text).replace("\\n", "\n")
    return re.sub(r"\\(\W)", r"\1", text) if found else None
