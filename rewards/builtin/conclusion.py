"""What `math` and `multiple_choice` share: the part of a text that concludes it, and what marks or denies an answer."""

import re
from collections.abc import Iterator
from typing import Any

from rewards.builtin.expressions import Span

MAX_ANSWER_LENGTH = 1000
ADVERB = r"(?:(?!un|hard|wrong|incor)[a-z]{2,12}ly|therefore|thus|then|indeed|here|most|still)"
IS = rf"(?:(?: {ADVERB})?(?:\s+is|'s| (?:would|should|must|will|(?:has|seems|appears) to) be)\b[\s*]*:?| ?(?:[:=—]|- ))"
MARKER = rf"####|^[#\d. ]*(?:\w+ )?(?:answer|result) ?$|\banswer(?: (?:to|for) [^.,\n]{{1,40}}?)?{IS}"
HEDGE = r"or(?: else| even)?|maybe|perhaps|possibly|alternatively|(?:but )?it (?:could|might|may) (?:also )?be"
# A denial reaches its value across words that only link the two: "I don't think that the answer is 5".
_LINK = r"be|equals?|to|exactly|just|even|really|think|believe|that|the|correct|answer|it|is|choose|pick|option|choice"
_DENIAL = r"not|n't|never|neither|nor(?<!\wnor)|rather than|instead of|wrong answer|incorrect answer"
_WRONG = (
    r"(?:(?: is|'s| was)(?: not|n't) (?:the answer|correct|right|it)|(?: is|'s| was) (?:wrong|incorrect|a mistake))"
)
_DENIED_BEFORE = re.compile(rf"(?:{_DENIAL})(?: +(?:{_LINK}))*[ :$*\\(]*$")
_DENIED_AFTER = re.compile(rf"[ $*\\)]*?(?:,? (?:which|but (?:that|this|it)))?{_WRONG}\b", re.IGNORECASE)

# A withdrawal ends all that came before it. A doubt does so only if another answer follows.
_DOUBT = r"wait|actually|hm+|oops|sorry|hold on|on (?:second thoughts?|reflection)|no(?=[,:!—]| -| wait)|等等|其实"
_WITHDRAWAL = (
    r"I(?:'m| am| was|'ve| have)? (?:wrong|mis[a-z]+(?:ed|read|t[oa]+k(?:en)?)|made an? (?:\w+ )?(?:mistake|error)"
    r"|take (?:that|it) back|retract|withdraw|changed? my)|my (?:mistake|error|bad)|(?:scratch|ignore|disregard) that"
    r"|never mind|correction(?=:)|不对|更正|(?:我|刚才)*[算看写搞弄选]错了"
)
_TURN = re.compile(
    rf"[.!?\n,;:—。！？，][ *(]*+(?=[^\W\d])(?i:(?:(?:but|oh|or|however),? )?(?:(?P<withdrawn>{_WITHDRAWAL}"
    rf"|(?:(?<=[.!?\n] |.\n)(?:but |however, )?that|(?:(?:{_DOUBT})\W+)+(?:that|this|it)){_WRONG})|{_DOUBT})(?![a-z]))"
)
_CONFIRMED = re.compile(
    r"\b(?:yes|confirm|match|(?:that|it|which)(?:'s| is) (?:corr|right))|(?:check|verif)[^=]{0,80}="
)
_TAG = r"(answer|ans|solution|result|final|choice|output|box)"
_ANSWER_TAG = re.compile(rf"[<\[]\|?/?(?i:(?:[a-z]{{1,9}}_){{0,2}}{_TAG}(?:_[a-z]{{1,9}})?)\|?[>\]]")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
# Up to the last place in a text after which no value goes on, as "42" may with "0", ".5" or " million".
_SETTLED = re.compile(r".*(?:\n|[.!?](?=\s)|(?<!\d)\.$|[,;](?= [A-Za-z]+ )| (?=(?:because|since) ))", re.DOTALL)


def question_of(prompt: Any) -> str:
    """A text prompt, or the last user message. Earlier messages are instructions and worked examples."""
    if isinstance(prompt, list):
        prompt = next((message.get("content") for message in reversed(prompt) if message.get("role") == "user"), None)
    return prompt if isinstance(prompt, str) else ""


def conclusions(text: str, question: str) -> Iterator[str]:
    """Where to look for the answer: after the last doubt, and then in all that was not withdrawn or only repeated."""
    if " " in (question := question.strip()) and question in text and not text.replace(question, "").strip():
        return
    text = re.sub(r"(?m)^(?:> ?)+", "", text) if "\n>" in f"\n{text}" else text
    turns = list(_TURN.finditer(text.replace("’", "'")))
    if turns and not turns[-1]["withdrawn"] and not _CONFIRMED.search(text[turns[-1].end() :].lower()):
        yield _untagged(text[turns[-1].end() :])
    yield _untagged(text[max((turn.end() for turn in turns if turn["withdrawn"]), default=0) :])


def _untagged(text: str) -> str:
    """`####` and what the last answer tags hold. Those of another name, such as <solution>, may hold only a value."""
    tags = list(_ANSWER_TAG.finditer(text))[-20:] if ">" in text or "]" in text else []
    for tag, following in reversed(list(zip(tags, [*tags[1:], None], strict=False))):
        held = text[tag.end() : following.start() if following else None].strip()
        closes = re.search("/|end", tag[0], re.IGNORECASE)
        if not closes and (tag[1].lower() == "answer" or (following and len(held.split()) <= 8)):
            return f"#### {held}" + "\n" * bool(following)
    return text.lstrip(",:!，：").strip() + "\n" * text.endswith("\n")


def denied(before: str, after: str) -> bool:
    """Whether the words around a value say that it is not the answer."""
    return bool(_DENIED_BEFORE.search(before[-50:].lower()) or _DENIED_AFTER.match(after))


def settled(text: str) -> str:
    """The part of a text that was cut off which no further token could have given another meaning."""
    return found[0] if (found := _SETTLED.match(text)) else ""


def boxes(text: str) -> list[Span]:
    """Each closed `\\boxed{}` that holds something and lies in no other."""
    opened = {match.end() - 1: match.start() for match in _BOX.finditer(text)}
    stack: list[int] = []
    found: list[tuple[int, int, int]] = []
    for brace in re.compile(r"\\[{}]|[{}]").finditer(text, min(opened)) if opened else ():
        if brace[0] == "{":
            stack.append(brace.start())
        elif brace[0] == "}" and stack and (start := stack.pop()) in opened:
            found = [*(box for box in found[-20:] if box[0] < start), (opened[start], start + 1, brace.start())]
    return [Span(at, end + 1, held) for at, start, end in found if (held := _BOX.sub("{", text[start:end]).strip())]
