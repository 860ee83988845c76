"""Finding the final answer in a completion's text."""

import re
from typing import NamedTuple

NUMBER = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!)\d{3})+(?!\d)(?:\.\d+)?|\d+(?:\.\d+)?|(?<![\w.])\.\d+)"
# A minus that follows a word or a bracket is a subtraction or a range, not a sign.
_SIGNED = (
    r"(?:(?<![\w)])-|±|\\pm ?)?(?:\d*\\[dt]?frac(?:\{(?:[^{}]|\{[^{}]{0,20}\}){1,40}\}){2}"
    r"|\\sqrt\{\d+\}|√\d+|\b[xy](?:\^\d)? ?[-+] ?\d+|\d+ \d/\d+"
    rf"|(?:\\?\$)?{NUMBER}(?:/\d+| / \d+|[eE][-+]?\d+)?(?:\^\{{?\d+\}}?)?(?:\\?%)?"
    # What makes it another number.
    r"(?: ?(?:\\sqrt\{\d+\}|√\d+|\\pi\b|π|(?:thousand|[mb]illion|trillion)\b)"
    r"|[xy]\b(?:\^\d)?(?: ?[-+] ?\d*[xy]?\b)*)?)"
)
_VALUE = re.compile(
    r"\$\$(?P<a>[^$]+)\$\$|\\\[(?P<b>[\s\S]{1,500}?)\\\]|\\\((?P<c>.{1,500}?)\\\)"
    r"|(?<!\\)\$(?P<d>[^\s$][^$\n]{0,500}?)(?<![\\\s])\$(?!\d)"  # not "$5 and $6"
    r"|(?P<exponent>\^\{?\d+)"  # of a unit, as in cm^2
    rf"|(?P<e>{_SIGNED})"
)
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_MARKER = re.compile(r"####|\banswer(?:\s+is\b[\s*]*:?|[\s*]*[:=])", re.IGNORECASE)
_WORD = re.compile(r"(?<![\\{A-Za-z])(?!sqrt|pi\b)[A-Za-z]{2,}(?![A-Za-z]*\})")
_OPENING = re.compile(r"(?:[^\w]|about|approximately|exactly|equal to|therefore|[a-z] ?=)*", re.IGNORECASE)
# What stands between the items of a list, or the candidates of a hedge.
_LISTING = re.compile(
    r"[ $*]*(?:[,;]|,? *and|(?:[a-z]+)?[ ,(]*\bor(?: +(?:maybe|perhaps|possibly))?)[ $*]*", re.IGNORECASE
)
_CLAUSE = re.compile(r" +(?:[a-z]+ +)?(?:remains?|are|is|were|was|left)\b")


class _Found(NamedTuple):
    start: int
    end: int
    text: str


def conclusion(text: str) -> str:
    """What follows the reasoning, and of that what the last <answer> tags hold, marked as an answer."""
    rest = text.rpartition("</think>")[2].strip() or text
    _, tag, tagged = rest.rpartition("<answer>")
    return f"#### {tagged.partition('</answer>')[0].strip()}" if tag else rest


def boxed_answer(text: str) -> str | None:
    """What the last closed `\\boxed{}` holds, with any boxes that are listed directly before it."""
    opened = {match.end() - 1: match.start() for match in _BOX.finditer(text)}
    stack, boxes = [], []
    for brace in re.finditer(r"\\[{}]|[{}]", text):
        if brace[0] == "{":
            stack.append(brace.start())
        elif brace[0] == "}" and stack and (start := stack.pop()) in opened:
            boxes.append(_Found(opened[start], brace.end(), text[start + 1 : brace.start()]))
    return _listed(text, [box for box in reversed(boxes) if box.text.strip()])


def final_answer(text: str, numeric: bool) -> str | None:
    """The last box, else what directly follows `####` or an answer phrase, else the last number or formula.

    `numeric` says that the gold is a number, so that a word or a formula without digits is passed over.
    """
    boxed = boxed_answer(text)
    if boxed is not None:
        return boxed
    text = re.sub(r"[\u2212\u2013]|\bnegative (?=\d)", "-", text).replace("**", "").replace("`", "")
    for marker in reversed(list(_MARKER.finditer(text))[-20:]):
        if stated := _stated_answer(text[marker.end() :].strip(), numeric):
            return stated
    return _listed(text, _values(text, numeric)[::-1])


def _stated_answer(rest: str, numeric: bool) -> str | None:
    sentence = re.split(r"\n|[.!](?:\s|$)", rest, maxsplit=1)[0].strip()
    values = _values(rest, numeric)
    direct = bool(values) and bool(_OPENING.fullmatch(rest, 0, values[0].start))
    if re.match(r"\d{1,2}[.):] +[A-Za-z].*\n[\s\S]*\d", rest):  # a numbered step or heading: "2. Add them up"
        return None
    if (
        not numeric
        and (sentence.isalpha() or not _WORD.search(sentence))
        and not sentence.startswith(("$", "\\[", "\\("))
    ):
        return sentence
    if not direct:
        return None
    if bound := re.match(r" to \$?[\d,.]*\d", sentence[values[0].end :]):  # a range
        return f"{values[0].text}, {bound[0][4:]}"
    # "9 * 2 = 18 apples" states 18, and "5 + 7" states no number.
    calculation = re.match(r"[-+*/×÷x=^()$\\ \d.,]*", sentence[values[0].end :])
    assert calculation  # it may be empty
    if re.match(r"\s*[-+*/×÷x=^]\s*[$(]*\d", calculation[0]):
        return sentence[values[0].start : values[0].end + calculation.end()].strip(" ,(")
    # "3 boxes x 6 eggs = 18" is the start of the working, unless it explains: "18, as 3 x 6 = 18".
    if "=" in re.split(r"[(,]|\b(?:because|since|as)\b", sentence[values[0].end :], maxsplit=1)[0]:
        return None
    return _listed(rest, values)


def _values(text: str, numeric: bool) -> list[_Found]:
    matches = (match for match in _VALUE.finditer(text) if match.lastgroup != "exponent")
    found = [_Found(match.start(), match.end(), match[str(match.lastgroup)].strip()) for match in matches]
    return [value for value in found if not numeric or re.search(r"\d", value.text)]


def _listed(text: str, found: list[_Found]) -> str | None:
    """The first of `found`, joined by those that form a list with it, so that "3 or 4" is neither 3 nor 4."""
    run = found[:1]
    for item in found[1:]:
        left, right = sorted((run[-1], item))
        if right.start - left.end > 40 or not _LISTING.fullmatch(text, left.end, right.start):
            break
        run.append(item)
    # A clause, not a list: "after selling 4, 18 remain".
    if len(run) == 2 and _CLAUSE.match(text, max(run).end) and "or" not in text[min(run).end : max(run).start]:
        run = run[:1]
    return ", ".join(dict.fromkeys(value.text for value in sorted(run))) if run else None
