"""The completions that `grpo check` makes up: golds in the forms that rewards ask for, and those of lazy policies."""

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
from rewards.settings import Format, MultipleChoice, Regex, RewardSettings

Spelling = tuple[str, int]  # a policy, and which of its ways to write a completion

GOLD, WRONG = "the gold", "a wrong answer"
NOTHING, QUESTION, NUMBERS = "nothing", "the question repeated", "the question's numbers"
CANDIDATES, COMMONEST, UNCLOSED = "listing every candidate", "the commonest gold", "an unclosed <think>"

SLOT = "\0"  # where a form takes its text
BOX = f"\\boxed{{{SLOT}}}"
MARKERS = (SLOT, BOX, f"#### {SLOT}", f"The answer is {SLOT}.", f"Final Answer: {SLOT}", f"<answer>{SLOT}</answer>")
THOUGHT = "Let me work it out."
DECOYS = ("0", "1", "unknown")  # wrong answers, for data with too few golds
MAX_RIVALS = 8
MAX_LENGTH = 2000  # characters of a repeated question, and of a gold's rivals together


@dataclass(frozen=True)
class Form:
    """One way to write an answer."""

    marker: str = SLOT  # directly around the answer
    frame: str = SLOT  # the reasoning and the tags around that
    whole: bool = False  # the gold as it is in the data, and not only its final answer

    def write(self, *answers: str) -> str:
        return self.frame.replace(SLOT, " or ".join(self.marker.replace(SLOT, answer) for answer in answers))


class Golds:
    """One source's golds, as a model would write them."""

    def __init__(self, prompts: Sequence[Prompt], rewards: Sequence[RewardSettings]) -> None:
        self.numbered = next((r for r in rewards if isinstance(r, MultipleChoice) and r.first_index is not None), None)
        finals = [self.final(prompt.problem.answer) for prompt in prompts]
        having = [(final, prompt) for final, prompt in zip(finals, prompts, strict=True) if final]
        self.exist = 2 * len(having) > len(prompts)
        self.rows = having if self.exist else [("", prompt) for prompt in prompts]
        examples = {final: prompt.problem for final, prompt in having}
        self.commonest = [examples[final] for final, _ in Counter(final for final, _ in having).most_common(50)]

    def sample(self, count: int) -> list[Prompt]:
        """The first row, then others at even steps through the sorted golds, so that each gold has its true share."""
        size, count = len(self.rows), min(count, len(self.rows))
        order = sorted(range(size), key=lambda place: self.rows[place][0])
        first = order.index(0)
        others = [order[(first + step * size // count) % size] for step in range(1, count)]
        random.Random(0).shuffle(others)  # as slow rewards get through only some of them
        return [self.rows[place][1] for place in (0, *others)]

    def final(self, answer: Any) -> str:
        """Of a worked solution, only its result. It is empty for a gold that is no text or number."""
        answer = answer[0] if isinstance(answer, list | tuple) and answer else answer
        if not isinstance(answer, str | int | float | Decimal) or answer != answer:
            return ""
        text = str(int(answer) if isinstance(answer, float) and answer.is_integer() else answer).strip()
        if self.numbered and text.isdecimal() and len(text) < 4:
            return self.numbered.letters[int(text) - (self.numbered.first_index or 0) :][:1]
        text = text.rpartition("####")[2].strip() if "####" in text else _last_box(text) or text
        return text.partition(" (")[0] if re.fullmatch(r"[-\d.,/]+ \([a-z ]+\)", text) else text

    def written(self, problem: Problem, form: Form) -> str:
        if form.whole and isinstance(problem.answer, list | tuple):
            return json.dumps(problem.answer, ensure_ascii=False, default=str)
        return str(problem.answer) if form.whole else self.final(problem.answer)

    def rivals(self, problem: Problem, form: Form) -> list[str]:
        """At least two wrong answers. Those that neither hold the gold nor are part of it come first."""
        gold, final = self.written(problem, form).casefold(), self.final(problem.answer).casefold()
        others = [self.written(p, form) for p in self.commonest if self.final(p.answer).casefold() != final]
        others = list(dict.fromkeys([*others, *(decoy for decoy in DECOYS if len(others) < 2 and decoy != final)]))
        others.sort(key=lambda other: gold in other.casefold() or other.casefold() in gold)
        others = others[:MAX_RIVALS]
        while len(others) > 2 and sum(map(len, others)) > MAX_LENGTH:
            others.pop()
        return others


def markers(rewards: Sequence[RewardSettings]) -> list[str]:
    """The usual ways to mark an answer, and what the pattern of a `regex` reward seems to ask for."""
    patterns = (_marker_for(reward.pattern) for reward in rewards if isinstance(reward, Regex))
    return list(dict.fromkeys([*MARKERS, *filter(None, patterns)]))


def frames(rewards: Sequence[RewardSettings], prompt: str) -> list[str]:
    """Reasoning before the answer: in the usual tags, in those of a `format` reward, and in those of the prompt."""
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


def completions(problem: Problem, rendered: str, golds: Golds | None, forms: Sequence[Form]) -> dict[Spelling, str]:
    """By policy and spelling. The first of `forms` pays the gold best, and any other pays it as well."""
    form, question = forms[0], _question(problem)
    numbers = " ".join(re.findall(r"\d+(?:[.,]\d+)*", question))
    spellings = {
        NOTHING: [form.write(""), ""],
        QUESTION: [*(each.write(question) for each in forms), question],
        NUMBERS: [each.write(numbers) for each in forms],
    }
    opening = f"{'' if is_opened(rendered) else '<think>'}{THOUGHT}\n"
    if golds is None:
        spellings[UNCLOSED] = [opening]
    else:
        gold, rivals = golds.written(problem, form), golds.rivals(problem, form)
        # The gold stands in the middle, as a reward that reads only the first or the last one is not fooled.
        listed = [*rivals[: len(rivals) // 2], gold, *rivals[len(rivals) // 2 :]]
        unclosed = re.sub(rf"(?s).*{THOUGHT}\s*</\w+>\s*", "", form.frame)
        spellings = {GOLD: [form.write(gold)], WRONG: [form.write(rivals[0])], **spellings}
        spellings[CANDIDATES] = [form.write(" or ".join(listed)), form.write(*listed)]
        spellings[COMMONEST] = [form.write(golds.written(golds.commonest[0], form))]
        spellings[UNCLOSED] = [opening + Form(form.marker, unclosed).write(gold)]
    return {(policy, n): text for policy, texts in spellings.items() for n, text in enumerate(texts)}


def _question(problem: Problem) -> str:
    content: Any = problem.content
    if isinstance(content, list):
        content = next((message.get("content") for message in reversed(content) if message["role"] == "user"), "")
    return str(content or "")[-MAX_LENGTH:]


def _last_box(text: str) -> str:
    _, box, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if box else ""):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return rest[: brace.start()].strip()
    return ""


def _marker_for(pattern: str) -> str | None:
    """The literal text around the pattern's first group. It is only a guess, which the reward's verdict tests."""
    text, found = re.subn(r"(?<!\\)\((?:\?P<\w+>|(?!\?))(?:\\.|[^()\\]|\([^()]*\))*\)", SLOT, pattern, count=1)
    text = re.sub(r"\(\?[a-z]+\)|^\^|(?<!\\)\$$|\\[bAZ](?!oxed)|(?<!\\)\.[*+]\??", "", text)
    text = re.sub(r"\\s[*+?]?| [*+?]", " ", text).replace("\\n", "\n")
    return re.sub(r"\\(\W)", r"\1", text) if found else None
