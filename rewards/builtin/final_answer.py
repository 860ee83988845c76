"""Finds the final value of a completion. It is taken whole, and where that is unclear there is none."""

import re
from collections.abc import Iterator

from rewards.builtin.conclusion import ADVERB, HEDGE, MARKER, MAX_ANSWER_LENGTH, boxes, conclusions, denied, settled
from rewards.builtin.expressions import MAGNITUDE, Span, expressions, read_number
from rewards.builtin.spelling import plain, undelimited
from rewards.builtin.units import UNIT

_WINDOW = 2 * MAX_ANSWER_LENGTH  # how much text is read around an answer, which bounds the work on a long completion
_PIECE = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d_]+|[-+*/^=]")
_MARKER = re.compile(MARKER, re.IGNORECASE | re.MULTILINE)
_OPENING = re.compile(rf"(?:[^\w]|about|equal to|{ADVERB}|[A-E](?=\)))*", re.IGNORECASE)
_SENTENCE_END = re.compile(r"\n|[.!?](?=\s|$)")
_STEP = re.compile(r"\d{1,2}[.):] +[A-Za-z].*\n\D*\d")  # a numbered step or heading: "2. Add them up"
_WORD = re.compile(r"(?<![\\{A-Za-z])(?!sqrt|pi\b)[A-Za-z]{2,}(?![A-Za-z]*\})")
_LABEL = re.compile(r"^\(?[A-E]\) ?(?=[-\d\\({])(?!\\(?:times|cdot))")  # of an option: "(B) 45"
# In a formula, unlike a sentence, "!" is a factorial and a lone letter that is no unit is a factor.
_FORMULA_GOES_ON = re.compile(r"!|-$| [b-zA-Z]\b(?<![mgshlLNJWVKCFA])(?!\.)")
_COUNTS = "zero|one|two|three|four|five|six|seven|eight|nine|ten|eleven|twelve|[a-z]+teen|(?:twen|thir|for|fif)ty"
_ORDINALS = r"four|fif|six|seven|eigh|nin|ten|eleven|twelf|[a-z]+(?:teen|tie|illion)|hundred|thousand"
_PARTS = rf"half|halves|(?:third|(?:{_ORDINALS})th)s?(?![ -]grade)"
COUNTED_IN = re.compile(rf"(?:many |\bin |多少|几)(dozen|{MAGNITUDE}|(?:{_PARTS})(?<=s))")  # the question's own unit
# Words that make another value of the one beside them. Any other word is a unit or prose.
_CHANGED_BEFORE = re.compile(
    r"(?:\b(?:(?:more|less|fewer|greater|larger|smaller|other) than|anything (?:but|except)|twice|minus|plus"
    rf"|(?:divided|multiplied) by)|(?:%|\b(?:root|square|cube|factorial|reciprocal|log\w*(?: base \d+)?|{_PARTS})) of"
    # These are also ordinary prose, so they count only where they open the answer.
    r"|(?:^ ?|answer is )(?:at (?:least|most)|(?:over|under|above|below|double|triple|half|(?:\w+ )?root)(?! ?:)))"
    r"[ :$]*$",
    re.IGNORECASE,
)
_CHANGED_AFTER = re.compile(
    rf"[ $]*(?:(?:{_PARTS}|squared|cubed|factorial|doubled|halved|(?:dozen|{MAGNITUDE})s?|plus|minus|raised to"
    rf"|to the (?:\w+ )?power|(?:times|over|(?:divided|multiplied) by|point) (?:{_COUNTS}|itself)|root \d+"
    rf"|to the (?:{_PARTS})(?! \w))\b"
    rf"|(?:[a-z]+ )?[ ,(]*(?:and (?:a|{_COUNTS})[ -](?:{_PARTS}|quarters?)|or (?:more|less|fewer|not|{_COUNTS}))\b)",
    re.IGNORECASE,
)
_SCALE = re.compile(rf"(?: ?(?:{MAGNITUDE})(?![a-z]))+| ?%| ?(?:\\times|\\cdot) ?10\^\{{?-?\d+\}}?")
# What stands between the candidates of a hedge, and between the items of a list.
_HEDGE = re.compile(rf"[ $]*[^\W\d]*[\s,.(]*(?:\b(?:{HEDGE})\b[\s,$]*)+", re.IGNORECASE)
_RECALLS = re.compile(r" (?:all|the|for|in|of|after|over|per|each|with|from|his|her|their|its) \$?$")
_LIST = re.compile(r"[ $]*(?:[,;|]|,? *and)[ $]*", re.IGNORECASE)


def final_answer(
    text: str, numeric: bool, question: str = "", require_box: bool = False, finished: bool = True
) -> str | None:
    """The last box, else what directly follows `####` or an answer phrase, else the last expression.

    `numeric` says that the gold is a number, so that a word or a formula without digits is passed over.
    A text that was cut off has an answer only if that is marked, and has ended before the cut.
    """
    for part in conclusions(text, question):
        if (given := boxed_answer(part, numeric)) is None:
            if (given := _marked(part, numeric, question)) is None:
                given = _last_expression(plain(part.strip()), numeric, question) if finished else None
            elif not finished and (given != _marked(settled(part), numeric) or re.search(r"\d.*=", given)):
                given = None  # it may go on, or is a step of the working
            given = given and ("" if require_box else given)
        if given is not None:
            return given if 0 < len(given) <= MAX_ANSWER_LENGTH else None
    return None


def boxed_answer(text: str, numeric: bool = False) -> str | None:
    """What the last box holds, with the candidates that are listed beside it. It is "" if that is denied."""
    if not (found := boxes(text)):
        return None
    run, after = found[-1:], undelimited(plain(text[found[-1].end :][:100]).partition("\n")[0])
    if denied(plain(text[: found[-1].start][-50:].rstrip("$")), f" {after}".replace(" ,", ",")):
        return ""
    for box in reversed(found[:-1]):
        gap = undelimited(plain(text[box.end : run[0].start][:100]))
        if re.search(r"[\w=→]", gap) and not (_HEDGE.fullmatch(gap) or _LIST.fullmatch(gap)):
            break
        run.insert(0, box)
    last = _with_suffix(run[-1].text, f" {after}") if numeric and after.strip(".") else run[-1].text
    alternative = re.findall(rf"^(?:[ ,(]*(?:{HEDGE}))+ +(-?\d[\d./]*\d%?|-?\d%?)", after)
    return last and ", ".join(dict.fromkeys([*(box.text for box in run[:-1]), last, *alternative]))


def sole_value(answer: str, leading: bool = False) -> str | None:
    """The one expression of a box or a gold, without its option's label and its unit: "(B) 17 (marbles)" is "17".

    It is "" if the words change it, and None if there is not just one. With `leading`, no word may come before it.
    """
    text = _LABEL.sub("", undelimited(plain(answer)))
    if len(found := expressions(text)) != 1 or (leading and found[0].start):
        return None
    before, after = text[: found[0].start], text[found[0].end :]
    if _FORMULA_GOES_ON.match(after) or (before and re.fullmatch(r"\W*[A-Za-z]? ?", before)):
        return None
    return "" if re.search(r"\b(?:or|not)\b", after) else _in_context(text, found[0], numeric=False)


def _marked(text: str, numeric: bool, question: str = "") -> str | None:
    places = [at for word in ("####", "answer", "result", "答") if (at := text.lower().find(word)) >= 0]
    text = plain(text[text.rfind("\n", 0, min(places)) + 1 :]) if places else ""
    for marker in list(_MARKER.finditer(text))[:-21:-1]:
        rest = text[marker.end() : marker.end() + _WINDOW].strip()
        stated = None if denied(text[: marker.end()], "") else _after_marker(rest, numeric)
        if stated is None and re.search(r"(?i)final answer\W*(?:is\W*)?$", text[: marker.end()][-20:]):
            stated = _last_expression(re.split(r"\n\n|\b[Cc]heck", rest)[0], numeric, question)  # a whole sentence
        if stated is not None:
            return stated
    return None


def _after_marker(rest: str, numeric: bool) -> str | None:
    """What follows a marker. It is None if no answer follows, and "" if one follows that is unclear."""
    sentence = _SENTENCE_END.split(rest, maxsplit=1)[0].strip()
    if not sentence or _STEP.match(rest) or rest.startswith("?", len(sentence)):
        return None
    is_formula = not sentence.startswith(("$$", "\\[")) and (sentence.isalpha() or not _WORD.search(sentence))
    if rest.isdecimal() or (is_formula and not numeric):
        return undelimited(sentence) or None
    found = expressions(rest := _LABEL.sub("", rest))
    if not found or not _OPENING.fullmatch(rest, 0, found[0].start):
        return "" if re.fullmatch(_COUNTS, sentence, re.IGNORECASE) else None
    after = _SENTENCE_END.split(rest[found[0].end :], maxsplit=1)[0]
    # "3 boxes x 6 eggs = 18" is the start of the working, unless it explains: "18, as 3 x 6 = 18".
    if re.search(r"=|(?:[+*]|\\times| x) ?\$?\d", re.split(r"[(,;]|\b(?:because|since|as|or)\b", after, maxsplit=1)[0]):
        return None
    if re.match(r",? (?:which )?(?:is|equals|gives|makes) \$?-?\d", after) and not read_number(found[0].text):
        return None
    return "" if re.match(r" to \$?\d", after) else _listed(rest, iter(found), numeric)  # a range is no value


def _last_expression(text: str, numeric: bool, question: str) -> str | None:
    """The last expression, unless its sentence asks or is copied from the question."""
    end = digits.end() if numeric and (digits := re.match(r"(?s).*\d", text)) else len(text)
    line = 0 if "\\" in text or "$$" in text else text.rfind("\n", 0, max(end - 50, 0)) + 1  # a formula spans lines
    text = text[max(end - _WINDOW, line) : end + MAX_ANSWER_LENGTH]
    found = [span for span in expressions(text) if not numeric or re.search(r"\d", span.text)]
    if len(found) > 1 and re.fullmatch(r"(?:(?! is | are )[^.\n]){0,40}", gap := text[found[-2].end : found[-1].start]):
        recalls = _RECALLS.search(gap) and found[-1].text in _PIECE.findall(question)  # "14 days for all 490 pages"
        found = found[:-1] if recalls or denied(gap, "") else found  # "18, not 20"
    if not found:
        return None
    before, after = _SENTENCE_END.split(text[: (last := found[-1]).start])[-1], _SENTENCE_END.split(text[last.end :])[0]
    # A number with its unit and no more is an answer, though the question may happen to hold it too.
    alone = not before.strip(" $") and len(after.split()) <= 1
    copied = question and not alone and quotes(before + text[last.start : last.end] + after, question)
    return None if copied or text.startswith("?", last.end + len(after)) else _listed(text, reversed(found), numeric)


def _listed(text: str, found: Iterator[Span], numeric: bool) -> str:
    """The first of `found`, joined by those that form a list with it, so that "3 or 4" is neither 3 nor 4."""
    run = [next(found)]
    while (span := next(found, None)) and _are_listed(text, *sorted((run[-1], span))):
        run.append(span)
    is_clause = re.match(r" +(?:[a-z]+ +)?(?:remains?|are|is|were|was|left)\b", text[max(run).end :][:40])
    if len(run) == 2 and is_clause and _LIST.fullmatch(text, min(run).end, max(run).start):
        run = run[:1]  # "after selling 4, 18 remain"
    values = [_in_context(text, span, numeric) for span in sorted(run)]
    return ", ".join(dict.fromkeys(values)) if all(values) else ""


def _are_listed(text: str, left: Span, right: Span) -> bool:
    if len(gap := text[left.end : right.start]) > 40 or _HEDGE.fullmatch(gap):
        return len(gap) <= 40
    if _LIST.fullmatch(gap):  # "x = 3, x = 4" is a list, and "2 * 5 = 10, 10 + 2 = 12" is working
        return left.text.rpartition("=")[0].strip() == right.text.rpartition("=")[0].strip()
    # Bare numbers on lines or in sentences of their own, but not the number of a step.
    if re.search(r"\w", gap) or ("\n" in gap and re.match(r"[.)] +[A-Za-z]", text[right.end : right.end + 9])):
        return False
    around = _SENTENCE_END.split(text[: left.start])[-1] + _SENTENCE_END.split(text[right.end :], maxsplit=1)[0]
    return all(read_number(span.text.lstrip("-* ")) for span in (left, right)) and not re.search(r"\w", around)


def _in_context(text: str, span: Span, numeric: bool) -> str:
    """The expression as the words around it leave it: "2 million" keeps its word, and "not 18" is nothing."""
    before, after = text[max(span.start - 50, 0) : span.start].rpartition("\n")[2], text[span.end : span.end + 100]
    if denied(before, after) or (before.rstrip(" :$")[-1:].isalpha() and _CHANGED_BEFORE.search(before)):
        return ""
    value = _with_suffix(span.text, after, unit=numeric)
    if not value.startswith(("-", "+", "*")) or "=" in value:
        return value
    # A leading sign may belong to a sum that words interrupt ("16 eggs - 3 eggs"), or be a bullet or a dash.
    spaced = value[1:2] == " "
    if before[-1:].isalpha() or (spaced and re.search(r"\d[ a-zA-Z]*$", before)):
        return ""
    is_mark = value[0] == "-" and not before.endswith("is ") if before.strip() else "\n" in text
    return value[2:] if spaced and is_mark else value


def _with_suffix(value: str, after: str, unit: bool = True) -> str:
    """The value with the magnitude and the unit that follow it. It is "" if the words there make another of it."""
    if (scale := _SCALE.match(after)) and not value.endswith("%"):
        value, after = value + scale[0], after[scale.end() :]
    measure = UNIT.match(f"0{after}", 1) if unit else None
    return "" if _CHANGED_AFTER.match(after) else value + (measure[0] if measure else "")


def quotes(sentence: str, question: str) -> bool:
    """Whether the words and numbers of a `plain` sentence stand in the question, in that order and unbroken."""
    pieces, lowered = _PIECE.findall(sentence.casefold()), question.casefold()
    if question.isascii() and not all(piece in lowered for piece in pieces if piece.isalpha()):
        return False
    return f" {' '.join(pieces)} " in f" {' '.join(_PIECE.findall(plain(question).casefold()))} "
