"""Finds the final answer of a completion. It is taken whole, and where that is unclear there is none.

Nothing counts as an answer that lies in the reasoning, or that is only copied from the question.
"""

import re
from collections.abc import Iterator
from typing import Any

from rewards.builtin.expressions import MAGNITUDES, Span, expressions, plain, read_number, undelimited

MAX_ANSWER_LENGTH = 1000
_WINDOW = 2 * MAX_ANSWER_LENGTH  # how much text is read around an answer, which bounds the work on a long completion

_PIECE = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d_]+|[-+*/^=]")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_MARKER = re.compile(r"####|\banswer(?:\s+is\b[\s*]*:?|[\s*]*[:=])", re.IGNORECASE)
_OPENING = re.compile(
    r"(?:[^\w]|about|approximately|exactly|equal to|therefore|thus|indeed|simply|[A-E](?=\)))*", re.IGNORECASE
)
_SENTENCE_END = re.compile(r"\n|[.!?](?=\s|$)")
# Up to the last place in a text after which no value goes on, as "42" may with "0", ".5" or " million".
_SETTLED = re.compile(r".*(?:\n|[.!?](?=\s)|(?<!\d)\.$|[,;](?= [A-Za-z]+ )| (?=(?:because|since) ))", re.DOTALL)
_STEP = re.compile(r"\d{1,2}[.):] +[A-Za-z].*\n\D*\d")  # a numbered step or heading: "2. Add them up"
_WORD = re.compile(r"(?<![\\{A-Za-z])(?!sqrt|pi\b)[A-Za-z]{2,}(?![A-Za-z]*\})")
_DIGIT = re.compile(r"\d")
_LAST_DIGIT = re.compile(r".*\d", re.DOTALL)
_LABEL = re.compile(r"^\(?[A-E]\) ?(?=[-\d\\({])(?!\\(?:times|cdot))")  # of an option: "(B) 45"
# In a formula, unlike a sentence, "!" is a factorial and a lone letter that is no unit is a factor.
_FORMULA_GOES_ON = re.compile(r"!|-$| [b-zA-Z]\b(?<![mgshlLNJWVKCFA])(?!\.)")
_PAGES = re.compile(r"(?<=pages )\d+-(?=\d)")  # this hyphen is neither a sign nor a subtraction

_COUNTS = "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen|(?:twen|thir|for|fif)ty"
_PARTS = (
    "half|halves|(?:third|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|[a-z]+(?:teen|tie)"
    rf"|{'|'.join(MAGNITUDES)})th)s?(?![ -]grade)"
)
_MULTIPLES = "|".join(["dozen", *MAGNITUDES])
_DENIAL = r"(?:\bnot|n't|\bcannot|\bnever|\bneither|\bnor)(?: (?:be|equals?|to|exactly|just|even|really|think|it|is))*"
_REJECTION = r"is(?: not|n't) (?:the answer|correct|right|it)|is (?:wrong|incorrect)"
_DENIED_BEFORE = re.compile(rf"{_DENIAL}[ $*\\(]*$", re.IGNORECASE)
_DENIED_AFTER = re.compile(rf"[ $*\\)]*(?:{_REJECTION})\b", re.IGNORECASE)
_MAGNITUDE = re.compile(rf" (?:{'|'.join(MAGNITUDES)})\b")
# Words that deny the value beside them, or make another value of it. Any other word is a unit or prose.
_CHANGED_BEFORE = re.compile(
    rf"(?:{_DENIAL}|\b(?:more|less|fewer|greater|larger|smaller|other|rather) than"
    r"|\b(?:anything (?:but|except)|instead of|twice|minus|plus|(?:divided|multiplied) by)"
    rf"|(?:%|\b(?:root|square|cube|factorial|reciprocal|log(?:arithm)?(?: base \d+)?|{_PARTS})) of"
    # These are also ordinary prose, so they count only where they open the answer.
    r"|(?:^ ?|answer is )(?:at (?:least|most)|(?:over|under|above|below|double|triple|half|(?:\w+ )?root)(?! ?:)))"
    r"[ :$]*$",
    re.IGNORECASE,
)
_CHANGED_AFTER = re.compile(
    rf"[ $]*(?:(?:{_PARTS}|squared|cubed|factorial|doubled|halved|(?:{_MULTIPLES})s?|{_REJECTION}"
    rf"|plus|minus|to the \w+ power|to the power|(?:times|over|(?:divided|multiplied) by) (?:{_COUNTS}|itself)"
    rf"|raised to|to the (?:{_PARTS})(?! \w)|point (?:{_COUNTS})|root \d+)\b"
    rf"|(?:[a-z]+ )?[ ,(]*(?:and (?:a|{_COUNTS})[ -](?:{_PARTS}|quarters?)|or (?:more|less|fewer|not|{_COUNTS}))\b)",
    re.IGNORECASE,
)
# What stands between the candidates of a hedge, and between the items of a list.
HEDGE_WORDS = r"or(?: else| even)?|maybe|perhaps|possibly|alternatively|(?:but )?it (?:could|might|may) (?:also )?be"
_HEDGE = re.compile(rf"[ $]*(?:[a-z]+)?[\s,.(]*(?:\b(?:{HEDGE_WORDS})\b[\s,$]*)+", re.IGNORECASE)
_CONTRAST = re.compile(r"(?: [a-z]+)?(?:(?:, | \(|,? and )not|,? (?:rather than|instead of)) \$?")
_LIST = re.compile(r"[ $]*(?:[,;|]|,? *and)[ $]*", re.IGNORECASE)
_COUNTED_IN = re.compile(rf"(?:many|in) (dozen|(?:{'|'.join(MAGNITUDES)})s)")
_CLAUSE = re.compile(r" +(?:[a-z]+ +)?(?:remains?|are|is|were|was|left)\b")


def question_of(prompt: Any) -> str:
    """A text prompt, or the last user message. Earlier messages are instructions and worked examples."""
    if isinstance(prompt, list):
        prompt = next((message.get("content") for message in reversed(prompt) if message.get("role") == "user"), None)
    return prompt if isinstance(prompt, str) else ""


def conclusion(text: str, prompt: Any = None) -> str:
    """The text outside the reasoning. If that has <answer> tags, it is a line of `####` and what the last ones hold."""
    if _repeats(text, question_of(prompt)):
        return ""
    _, tag, tagged = text.rpartition("<answer>")
    held, closed, _ = tagged.partition("</answer>")
    return f"#### {held.strip()}" + "\n" * bool(closed) if tag else text.strip() + "\n" * text.endswith("\n")


def settled(text: str) -> str:
    """The part of a text that was cut off which no further token could have given another meaning."""
    return found[0] if (found := _SETTLED.match(text)) else ""


def boxes(text: str) -> list[Span]:
    """Each closed `\\boxed{}` that holds something, in the order in which they close."""
    opened = {match.end() - 1: match.start() for match in _BOX.finditer(text)}
    stack, found = [], []
    for brace in re.finditer(r"\\[{}]|[{}]", text) if opened else ():
        if brace[0] == "{":
            stack.append(brace.start())
        elif brace[0] == "}" and stack and (start := stack.pop()) in opened:
            found.append((opened[start], start + 1, brace.start()))
    # Only the last ones are copied, as boxes in boxes would cost the square of the text's length.
    return [Span(at, end + 1, held) for at, start, end in found[-50:] if (held := text[start:end].strip())]


def boxed_answer(text: str, found: list[Span] | None = None) -> str | None:
    """What the last box holds, with any boxes that are listed directly before it. None if it is denied."""
    found = boxes(text) if found is None else found
    if not found:
        return None
    if _DENIED_BEFORE.search(text, max(found[-1].start - 40, 0), found[-1].start):
        return None
    if _DENIED_AFTER.match(text, found[-1].end):
        return None
    while len(found) > 1 and found[-1].text == text[found[-2].start : found[-2].end] and found[-2].end < found[-1].end:
        found = found[:-1]  # a box around a box
    run = found[-1:]
    for box in reversed(found[:-1]):
        if box.end > run[-1].start:  # it lies inside the other
            continue
        gap = undelimited(plain(text[box.end : run[-1].start][:100]))
        if re.search(r"[\w=→]", gap) and not (_HEDGE.fullmatch(gap) or _LIST.fullmatch(gap)):
            break
        run.append(box)
    alternative = re.match(r"[ $,(]*or +\$?(-?\d[\d./]*\d%?|-?\d%?)", text[found[-1].end : found[-1].end + 100])
    return ", ".join(
        dict.fromkeys([*(box.text for box in reversed(run)), *(alternative.groups() if alternative else ())])
    )


def final_answer(
    text: str, numeric: bool, question: str = "", require_box: bool = False, finished: bool = True
) -> str | None:
    """The last box, else what directly follows `####` or an answer phrase, else the last expression.

    `numeric` says that the gold is a number, so that a word or a formula without digits is passed over.
    A text that was cut off has an answer only if that is marked, and has ended before the cut.
    """
    if asked := _COUNTED_IN.search(question):  # then it is the unit, not a factor
        text = re.sub(rf" ?{asked[1]}s?\b", "", text)
    found = boxes(text)
    if found or require_box:
        given = boxed_answer(text, found)
    elif (given := _marked(bare := plain(text.strip()), numeric)) is None:
        given = _last_expression(bare, numeric, question) if finished else None
    elif not finished and (given != _marked(plain(settled(text)), numeric) or re.search(r"\d.*=", given)):
        given = None  # it may go on, or is a step of the working
    return given if given and len(given) <= MAX_ANSWER_LENGTH else None


def sole_value(answer: str, leading: bool = False) -> str | None:
    """The one expression of a box or a gold, without its option's label and its unit: "(B) 17 (marbles)" is "17".

    It is "" if the words change that expression, and None if there is not just one. With `leading`, no word may
    come before it.
    """
    if answer.isdecimal():
        return answer
    text = _LABEL.sub("", undelimited(plain(answer)))
    found = expressions(text)
    if len(found) != 1 or (leading and found[0].start):
        return None
    before, after = text[: found[0].start], text[found[0].end :]
    if _FORMULA_GOES_ON.match(after) or (before and re.fullmatch(r"\W*[A-Za-z]? ?", before)):
        return None
    return "" if re.search(r"\b(?:or|not)\b", after) else _value_in_context(text, found[0]) or ""


def _marked(text: str, numeric: bool) -> str | None:
    markers = list(_MARKER.finditer(text)) if "####" in text or "answer" in text.lower() else []
    for marker in markers[:-21:-1]:
        if (stated := _after_marker(text[marker.end() : marker.end() + _WINDOW].strip(), numeric)) is not None:
            return stated
    return None


def _after_marker(rest: str, numeric: bool) -> str | None:
    """What follows a marker. It is None if no answer follows, and "" if one follows that is unclear."""
    sentence = _SENTENCE_END.split(rest, maxsplit=1)[0].strip()
    if not sentence or _STEP.match(rest):
        return None
    if rest.isdecimal():
        return rest
    if not numeric and not sentence.startswith(("$$", "\\[")) and (sentence.isalpha() or not _WORD.search(sentence)):
        return undelimited(sentence) or None
    if not _OPENING.fullmatch(re.split(r"[\d\\$]|\b[a-zA-Z]\b(?!\))|sqrt", rest, maxsplit=1)[0]):
        return "" if re.fullmatch(_COUNTS, sentence, re.IGNORECASE) else None
    rest = _LABEL.sub("", rest)
    found = expressions(rest)
    if not found or not _OPENING.fullmatch(rest, 0, found[0].start):
        return None
    after = _SENTENCE_END.split(rest[found[0].end :], maxsplit=1)[0]
    # "3 boxes x 6 eggs = 18" is the start of the working, unless it explains: "18, as 3 x 6 = 18".
    if re.search(r"=|(?:[+*]|\\times| x) ?\$?\d", re.split(r"[(,;]|\b(?:because|since|as|or)\b", after, maxsplit=1)[0]):
        return None
    if re.match(r",? (?:which )?(?:is|equals|gives|makes) \$?-?\d", after) and not read_number(found[0].text):
        return None
    if re.match(r" to \$?\d", after):  # a range
        return ""
    return _listed(rest, iter(found)) or ""


def _last_expression(text: str, numeric: bool, question: str) -> str | None:
    """The last expression, unless its sentence asks or is copied from the question."""
    if len(text) > _WINDOW:
        end = digits.end() if (digits := _LAST_DIGIT.match(text)) and numeric else len(text)
        text = text[max(end - _WINDOW, 0) : end + MAX_ANSWER_LENGTH]
    if "pages" in text:
        text = _PAGES.sub("", text)
    found = [span for span in expressions(text) if not numeric or _DIGIT.search(span.text)]
    if len(found) > 1 and _CONTRAST.fullmatch(text, found[-2].end, found[-1].start):
        found.pop()  # "18, not 20"
    if not found:
        return None
    before, after = _sentence_around(text, found[-1])
    if text.startswith("?", found[-1].end + len(after)):
        return None
    # A number with its unit and no more is an answer, though the question may happen to hold it too.
    alone = not before.strip(" $") and len(after.split()) <= 1
    if question and not alone and quotes(before + text[found[-1].start : found[-1].end] + after, question):
        return None
    return _listed(text, reversed(found))


def _sentence_around(text: str, span: Span) -> tuple[str, str]:
    return _SENTENCE_END.split(text[: span.start])[-1], _SENTENCE_END.split(text[span.end :], maxsplit=1)[0]


def _listed(text: str, found: Iterator[Span]) -> str | None:
    """The first of `found`, joined by those that form a list with it, so that "3 or 4" is neither 3 nor 4."""
    run = [next(found)]
    for span in found:
        if not _are_listed(text, *sorted((run[-1], span))):
            break
        run.append(span)
    # A clause, not a list: "after selling 4, 18 remain".
    if len(run) == 2 and _CLAUSE.match(text, max(run).end) and _LIST.fullmatch(text, min(run).end, max(run).start):
        run = run[:1]
    values = [_value_in_context(text, span) for span in sorted(run)]
    return ", ".join(dict.fromkeys(filter(None, values))) if all(values) else None


def _are_listed(text: str, left: Span, right: Span) -> bool:
    gap = text[left.end : right.start]
    if len(gap) > 40:
        return False
    if _HEDGE.fullmatch(gap):
        return True
    if _LIST.fullmatch(gap):  # "x = 3, x = 4" is a list, and "2 * 5 = 10, 10 + 2 = 12" is working
        return left.text.rpartition("=")[0].strip() == right.text.rpartition("=")[0].strip()
    # Bare numbers on lines or in sentences of their own.
    if re.search(r"\w", gap) or not all(read_number(span.text.lstrip("-* ")) for span in (left, right)):
        return False
    if "\n" in gap and re.match(r"[.)] +[A-Za-z]", text[right.end : right.end + 9]):  # the number of a step
        return False
    return not re.search(r"\w", _sentence_around(text, left)[0] + _sentence_around(text, right)[1])


def _value_in_context(text: str, span: Span) -> str | None:
    """The expression as the words around it leave it: "2 million" keeps its word, and "not 18" is nothing."""
    value, end = span.text, span.end
    before = text[max(span.start - 50, 0) : span.start].rpartition("\n")[2]
    if magnitude := _MAGNITUDE.match(text, end):
        value, end = value + magnitude[0], magnitude.end()
    if _CHANGED_AFTER.match(text, end) or (before.rstrip(" :$")[-1:].isalpha() and _CHANGED_BEFORE.search(before)):
        return None
    if value[:1] not in "-+*>" or "=" in value:
        return value
    # A leading sign may belong to a sum that words interrupt ("16 eggs - 3 eggs"), or be a bullet or a dash.
    spaced = value[1:2] == " "
    if before[-1:].isalpha() or (spaced and re.search(r"\d[ a-zA-Z]*$", before)):
        return None
    is_mark = value[0] == "-" and not before.endswith("is ") if before.strip() else "\n" in text
    return value[2:] if spaced and is_mark else value


def _repeats(text: str, question: str) -> bool:
    """Whether the text is the whole question, once or more, and nothing else."""
    question = question.strip()
    return " " in question and question in text and not text.replace(question, "").strip()


def quotes(sentence: str, question: str) -> bool:
    """Whether the words and numbers of a `plain` sentence stand in the question, in that order and unbroken."""
    pieces = _PIECE.findall(sentence.casefold())
    lowered = question.casefold()
    if not all(piece in lowered for piece in pieces if piece.isalpha()):
        return False
    return f" {' '.join(pieces)} " in f" {' '.join(_PIECE.findall(plain(question).casefold()))} "
