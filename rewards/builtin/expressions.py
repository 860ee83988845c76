"""Finds where the mathematical expressions of a text begin and end, and reads the exact value of a plain number."""

import re
import unicodedata
from fractions import Fraction
from typing import Literal, NamedTuple

_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_SIGNS = str.maketrans(
    dict.fromkeys("\u2212\u2013", "-")
    | dict.fromkeys("\u00a0\u2009\u202f\t", " ")
    | dict.fromkeys("€£¥₹`\r", "")
    | {"×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/", "\u2044": "/", "±": r"\pm ", "≈": r"\approx "}
    | {"π": r"\pi ", "∞": r"\infty ", "≠": r"\ne ", "≤": r"\le ", "≥": r"\ge ", "\u222a": r"\cup ", "’": "'"}
    | {sign: " " + unicodedata.normalize("NFKD", sign).replace("\u2044", "/") for sign in "½⅓⅔¼¾⅕⅖⅗⅘⅙⅚⅐⅛⅜⅝⅞⅑⅒"}
)
_OPERATOR_WORDS = {
    "plus": "+",
    "added to": "+",
    "minus": "-",
    "times": "*",
    "multiplied by": "*",
    "divided by": "/",
    "to the power of": "^",
    "mod": r"\bmod",
    "more than": "+",
    "less than": "<",
}
_FONTS = "text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|rm|it|sf|tt)|mbox|boldsymbol|bf|bm|underline"


def _unwrapped(styled: re.Match[str]) -> str:
    """What a font command holds, set off by spaces except from a dollar sign, which must touch its formula."""
    left, right = (styled.string[max(at, 0) : at + 1] for at in (styled.start() - 1, styled.end()))
    return ("" if left == "$" else " ") + styled[1].strip() + ("" if right in "$.," else " ")


# Each rewrite is tried only on a text that holds one of its characters, which keeps ordinary prose fast.
_REWRITES = [
    (frozenset(characters), re.compile(pattern), replacement)
    for characters, pattern, replacement in (
        ("<", r"<<[^<>\n]{0,200}>>", ""),  # GSM8K's calculator notes
        ("<", r"</?[a-z]{1,10}>|<\|\w{1,30}\|>", " "),
        ("\\", rf"\\(?:{_FONTS}) ?\{{([^{{}}]*)\}}", _unwrapped),
        ("\\", rf"\\(?:{_FONTS}|left|right|displaystyle|[lL]arge|LARGE|[hH]uge)(?![a-zA-Z])", ""),
        ("^", r"(?<=\d)\^(?:\{ ?(st|nd|rd|th) ?\}| (st|nd|rd|th)\b)", r"\1\2"),
        ("\\{", r",\\! ?|\{,\}", ","),
        ("\\", r"\\[$!]|\\(?=%)|\\boxed(?= +\d)|\\(?:text)?color\{\w+\}|\\(?:begin|end)\{align\w*\*?\}", ""),
        ("\\~", r"(?<!\\)\\[,;: ]|\\q?quad\b|~", " "),
        ("\\°", r"(?:°|\^ ?\\circ|\^\{\\circ\}|\\degree)(?: {0,3}[CF]\b)?", ""),
        (">\\", r"[-=]>|\\(?:[Rr]ightarrow|implies|therefore)\b", "→"),
        ("*", r"(?<=[\d)])(?:\*\*| \*\* )(?=\d)|(?<=\b10)\*\*(?=\(?-\d)", "^"),
        ("*_", r"\*\*+|__+", ""),
        ("*_", r"(?<![\w)}])([*_])(\S[^*_\n]{0,40}?)\1(?![\w(])", r"\2"),
        ("[(", r"(?:(?<=[(\[]-)|(?<=,)|(?<=, ))inf(?:inity)?(?=,|\))", r"\\infty"),
        ("U", r"(?<=[)\]]) ?U ?(?=[(\[])", r" \\cup "),
        ("√", r"√ ?(\d+(?:\.\d+)?|\([^()]{1,40}\)|[a-z])", r"\\sqrt{\1}"),
    )
]
_SPOKEN = re.compile(rf" (?<=[\d)}}$] )(?:({'|'.join(_OPERATOR_WORDS)})(?= [-$(\\]*\d)|per ?cent\b)")
_MARKS = frozenset().union(*(characters for characters, _, _ in _REWRITES))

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
_DELIMITERS = re.compile(r"\$|(?<!\\)\\[()\[\]]")

MAGNITUDES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_DECIMAL = r"(?:[1-9]\d{0,2}(?:(?:,\d{3})+|(?: \d{3})+)(?:\.\d+)?|\d+(?:\.\d*)?|\.\d+)"
_ARGUMENT = rf"(?:\{{ ?-?{_DECIMAL} ?\}}|\d)"
_NUMBER = re.compile(
    r"(?P<sign>- ?|\+)?(?:"
    rf"(?P<decimal>{_DECIMAL})(?:[eE](?P<e>[-+]?\d{{1,3}})| ?_ ?\{{?(?P<base>\d+)\}}?)?"
    rf"|(?:(?P<mantissa>{_DECIMAL}) ?(?:\\times|\\cdot|[*xX]) ?)?10 ?\^ ?[{{(]? ?(?P<power>[-+]?\d{{1,3}}) ?[}})]?"
    rf"|(?:(?P<whole>\d+)(?: | ?(?=\\)))?"
    rf"(?:(?P<top>{_DECIMAL}) ?/ ?(?P<bottom>-?{_DECIMAL})|\\[dtc]?frac ?(?P<over>{_ARGUMENT}) ?(?P<under>{_ARGUMENT}))"
    rf")(?: ?(?P<percent>%)| (?P<magnitude>{'|'.join(MAGNITUDES)}))?"
)
_WRAPPED = re.compile(r"\{ ?(.*?) ?\}|[(\[] ?([^,]*?) ?[)\]]")  # "(1,250)" is a pair


class Span(NamedTuple):
    start: int
    end: int
    text: str


class Number(NamedTuple):
    """A number that is written out, with no arithmetic left to do."""

    value: Fraction
    form: Literal["decimal", "fraction", "power"] = "decimal"
    operands: tuple[Fraction, ...] = ()  # the numbers that a fraction or a power of ten is written with
    percent: bool = False
    base: str | None = None  # with one, `value` is its digits read in base ten


def plain(text: str) -> str:
    """The text without its typography, and with one spelling for each sign."""
    if not text.isascii() or "`" in text or "\r" in text or "\t" in text:
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda raised: f"^{{{raised[0].translate(_RAISED)}}}", text).translate(_SIGNS)
    if marks := _MARKS.intersection(text):
        for characters, pattern, replacement in _REWRITES:
            if not marks.isdisjoint(characters):
                text = pattern.sub(replacement, text)
    if "  " in text:
        text = re.sub("  +", " ", text)
    if "egative " in text or "is minus " in text:
        text = re.sub(r"\b(?:[Nn]egative|(?<=is )minus) (?=\d)", "-", text)
    if " over " in text:  # "3 over 4" is a fraction, and "$30 over 4 days" is not
        text = re.sub(r"(?<=\d) over (?=\d+(?:[.,]?$|[.,]\s|\n))", "/", text)
    return _SPOKEN.sub(lambda spoken: f" {_OPERATOR_WORDS[spoken[1]]}" if spoken[1] else "%", text)


def undelimited(text: str) -> str:
    """The text on one line, without the signs that open and close a formula."""
    return " ".join(_DELIMITERS.sub("", text).split())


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
        factor, power = [_decimal(found["mantissa"])] if found["mantissa"] else [], Fraction(found["power"])
        value = (factor[0] if factor else 1) * Fraction(10) ** int(power)
        number = Number(value, "power", (*factor, Fraction(10), abs(power)))
    else:
        top, bottom = _decimal(found["top"] or found["over"]), _decimal(found["bottom"] or found["under"])
        if not bottom or (found["whole"] and not 0 < top < bottom):
            return None
        number = Number(int(found["whole"] or 0) + top / bottom, "fraction", (abs(top), abs(bottom)))
    if not (found["sign"] or found["magnitude"] or found["percent"]):
        return number
    scale = MAGNITUDES.get(found["magnitude"], 1) * (-1 if text.startswith("-") else 1)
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
