"""Finds where the mathematical expressions of a text begin and end, and reads the exact value of a plain number."""

import math
import re
from fractions import Fraction
from typing import NamedTuple

from rewards.builtin.spelling import CHINESE_MAGNITUDE, undelimited

_UNITS = "[kcm]m|[km]g|m[lL]|lbs?|oz|ft|in|mph|hrs?|mins?|secs?|st|nd|rd|th|[ap]m"
_TOKEN = re.compile(
    r"(?P<formula>\$\$[^$]{1,1000}\$\$|\\\[[\s\S]{1,1000}?\\\]|\\\(.{1,1000}?\\\)"
    r"|\$[^\s$][^$\n]{0,1000}?(?<![\\\s])\$(?!\d)"  # not "$5 and $6"
    r"|\\begin\{[\s\S]{1,1000}?\\end\{\w+\*?\})"
    r"|(?P<number>(?:\d+|(?<![\w.])\.\d+)(?:[.,:]\d+)*(?:[eE][-+]?\d+)?)"
    r"|(?P<operator>[-+*/^_=<>&]|!=|\\(?:times|cdot|div|pm|mp|approx|[lgn]eq?|[lg]t|cup|cap|in|bmod|\\)(?![a-zA-Z]))"
    r"|(?P<command>\\[a-zA-Z]+|(?:sqrt|cbrt|(?:arc)?(?:sin|cos|tan|cot)h?|log|ln|exp|gcd|lcm|pi)(?![a-zA-Z])"
    r"|[√∛∜])"
    # A unit keeps its exponent, as in cm^2. Other letters that touch a number are its factors, as in 2ab.
    rf"|(?P<word>(?:(?<=\d)(?:{_UNITS}|[A-Z][a-z]+|[kMG][BW]|[A-Za-z]{{4,}})\b"
    r"|(?:(?<=\d)[mgshL]|(?<=\d )[mgshlLNJWVKCF])\b(?! ?[-+*=(])"
    r"|(?!(?<=\d)[a-zA-Z]|(?!by|ax)[abxyz]{2,3}\b)[A-Za-z][A-Za-z']+|[^\W\d_a-zA-Z\u0370-\u03ff]+)"
    r"(?: (?!sqrt)[a-z]{4,}\b)*(?: ?/ ?[a-z]+\b)*(?: ?\^\{?-?\d\}?)?)"
    r"|(?P<letter>[^\W\d_])|(?P<open>[(\[{]|\\\{)|(?P<close>[)\]}]|\\\})|(?P<suffix>[%!])|(?P<comma>,)"
    r"|(?P<other>\\[()\[\]]|[^ $])"
)
_NESTING = dict.fromkeys("([{", 1) | dict.fromkeys(")]}", -1)

MAGNITUDES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
MAGNITUDE = "|".join([*MAGNITUDES, CHINESE_MAGNITUDE])
_DECIMAL = r"(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?:\.\d+)?|\d+(?:\.\d*)?|\.\d+)"
_ARGUMENT = rf"(?:\{{ ?-?{_DECIMAL} ?\}}|\d)"
_NUMBER = re.compile(
    r"(?P<sign>- ?|\+)?(?:"
    rf"(?P<decimal>{_DECIMAL})(?:[eE](?P<e>[-+]?\d{{1,3}})| ?_ ?\{{?(?P<base>\d+)\}}?)?"
    rf"|(?:(?P<mantissa>{_DECIMAL}) ?(?:\\times|\\cdot|[*xX]) ?)?10 ?\^ ?[{{(]? ?(?P<power>[-+]?\d{{1,3}}) ?[}})]?"
    rf"|(?:(?P<whole>\d+)(?: | ?(?=\\)))?"
    rf"(?:(?P<top>{_DECIMAL}) ?/ ?(?P<bottom>-?{_DECIMAL})|\\[dtc]?frac ?(?P<over>{_ARGUMENT}) ?(?P<under>{_ARGUMENT}))"
    rf")(?: ?(?P<percent>%)|(?P<magnitude>(?: (?:{'|'.join(MAGNITUDES)}))+))?"
)
_WRAPPED = re.compile(r"\{ ?(.*?) ?\}|[(\[] ?([^,]*?) ?[)\]]")  # "(1,250)" is a pair


class Span(NamedTuple):
    start: int
    end: int
    text: str


class Number(NamedTuple):
    """A number that is written out, with no arithmetic left to do."""

    value: Fraction
    is_fraction: bool = False
    percent: bool = False
    base: str | None = None  # with one, `value` is its digits read in base ten


def expressions(text: str) -> list[Span]:
    """The longest runs of numbers, operators, brackets and formulas in a `plain` text. A word ends a run."""
    runs: list[list[re.Match[str]]] = [[]]
    depth = 0
    for token in _TOKEN.finditer(text):
        kind, run = token.lastgroup, runs[-1]
        if kind in ("word", "other") or (kind == "comma" and not depth):
            if run:
                runs.append([])
            depth = 0
            continue
        if run and not depth and _apart(run[-1], token):
            runs.append(run := [])
        run.append(token)
        depth = depth + 1 if kind == "open" else max(depth - 1, 0) if kind == "close" else depth
    return [span for run in runs if run and (span := _trimmed(text, run))]


def _apart(left: re.Match[str], right: re.Match[str]) -> bool:
    """Whether a space parts two tokens, as in "18 (3 x 6)" or "18 a day". Two numbers stay together."""
    if left.end() == right.start() or "operator" in (left.lastgroup, right.lastgroup) or left.lastgroup == "command":
        return False
    if left[0] == "!" or right[0] in "([":
        return True
    if left.lastgroup == "number" and right.string.startswith("e^", right.start()):
        return False
    return right.lastgroup != "command" and any(t.lastgroup == "letter" and t[0] not in "xXyz" for t in (left, right))


def _trimmed(text: str, run: list[re.Match[str]]) -> Span | None:
    """The run without the punctuation of the sentence around it. An operator that lacks an operand stays."""
    if len(run) == 1 and run[0].lastgroup == "number":
        return Span(*run[0].span(), run[0][0])
    unclosed = sum([_NESTING.get(token[0], 0) for token in run])
    first, last = 0, len(run) - 1
    while first < last and (run[first][0] in "!,)]" or (unclosed > 0 and run[first][0] in "([")):
        unclosed, first = unclosed - _NESTING.get(run[first][0], 0), first + 1
    while first < last and (run[last][0] in "!,-([" or (unclosed < 0 and run[last][0] in ")]}")):
        unclosed, last = unclosed - _NESTING.get(run[last][0], 0), last - 1
    if first < last and run[last][0] == "/" and text[run[last].end() :][:3].strip().isalpha():  # $18/day
        last -= 1
    kinds = {token.lastgroup for token in run[first : last + 1]}
    if kinds.isdisjoint(("number", "formula", "command")) and not (last - first > 1 and "operator" in kinds):
        return None
    start, end = run[first].start(), run[last].end()
    return Span(start, end, undelimited(text[start:end]))


def read_number(text: str) -> Number | None:
    """The number that all of a `plain` text spells: `1,250.00`, `\\frac{3}{4}`, `2 1/2`, `4.5 \\times 10^{3}`, `8%`."""
    if (digits := text.removesuffix(".0")).isdecimal():
        return Number(Fraction(int(digits)))
    while wrapped := _WRAPPED.fullmatch(text):
        text = wrapped[1] or wrapped[2] or ""
    if not (found := _NUMBER.fullmatch(text)):
        return None
    if found["decimal"]:
        value = _decimal(found["decimal"])
        number = Number(value * Fraction(10) ** int(found["e"]) if found["e"] else value, base=found["base"])
    elif found["power"]:
        number = Number(_decimal(found["mantissa"] or "1") * Fraction(10) ** int(found["power"]))
    else:
        top, bottom = _decimal(found["top"] or found["over"]), _decimal(found["bottom"] or found["under"])
        if not bottom or (found["whole"] and not 0 < top < bottom):
            return None
        number = Number(int(found["whole"] or 0) + top / bottom, is_fraction=True)
    if not (found["sign"] or found["magnitude"] or found["percent"]):
        return number
    scale = math.prod(map(MAGNITUDES.__getitem__, (found["magnitude"] or "").split())) * (
        -1 if text.startswith("-") else 1
    )
    return number._replace(value=number.value * scale, percent=bool(found["percent"]))


def _decimal(text: str) -> Fraction:
    return Fraction(text.strip("{}").replace(",", "").replace(" ", ""))


def same_number(a: Number, b: Number) -> bool:
    """A percent sign or a base that only one of the two has may be understood: 8% is 8, and also 0.08."""
    if a.base and b.base and a.base != b.base:
        return False
    if a.percent != b.percent and _agree(*(n.value / 100 if n.percent else n.value for n in (a, b))):
        return True
    return _agree(a.value, b.value)


def _agree(a: Fraction, b: Fraction) -> bool:
    """Exactly, except that a decimal stands for a recurring one that it matches to six places and to 0.1%."""
    if a == b:
        return True
    if 1 in (a.denominator, b.denominator) or _terminates(a) == _terminates(b):
        return False
    return round(a, 6) == round(b, 6) and abs(a - b) <= abs(a) / 1000


def _terminates(value: Fraction) -> bool:
    return pow(10, value.denominator.bit_length(), value.denominator) == 0
