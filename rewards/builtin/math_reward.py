"""The `math` reward: is the final answer mathematically equal to the gold one?"""

import logging
import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from rewards.builtin.conclusion import MAX_ANSWER_LENGTH, question_of
from rewards.builtin.expressions import Number, expressions, read_number, same_number
from rewards.builtin.final_answer import COUNTED_IN, boxed_answer, final_answer, quotes, sole_value
from rewards.builtin.spelling import plain, undelimited
from rewards.builtin.units import UNIT, conversion

_TEXT = re.compile(r"\\(?:text|textbf|mathbf|mathrm|mbox)\{[^{}]*\}")
_WORDS_OR_LABEL = re.compile(r"\\text|\\mbox|\\mathrm|(?<![\\{a-zA-Z])[a-zA-Z]{3}|^\([A-E]\)| \([a-z]{2}\)$")
_WORDS = re.compile(r"[A-Za-z]{3,}(?: [A-Za-z]+)*")
_COMMA = re.compile(r"(?<!\\), (?![a-z]{2})")
_EQUALS = re.compile(r"(=|\\approx)")
_NO_EQUATION = re.compile(r"[<>]|!=|\\(?:[lgn]eq?|pm)\b|\b(?:or|not)\b|=.*(?:;|,\D|\band\b).*=")
_SIDE_BY_SIDE = re.compile(r"(?<![\w^_\\])\d+ \d+(?![\d/])")
# What a closed form does beyond plain arithmetic, each in signs and in words.
_OPERATIONS = [r"\^|power|次方", r"[\d)}]!|factorial|阶乘", "sqrt|root|根", r"binom|choose", "log|ln", "sin|cos|tan"]
_OPERATIONS += ["gcd|greatest common", "lcm|least common", "floor|ceil"]
_UNDONE = re.compile(r"(?<![\^_\d])\d+ ?(?:[-+*]|\\times|\\cdot) ?\d+(?![\^!\d])|\^ ?\{?[01](?![\d/])")  # 5+7, x^1

# math-verify's own time-outs are off, which it warns of. They are signals, which reach no big-number arithmetic,
# and they would score a sample 0 without a word. The deadline of the reward's process holds instead.
logging.getLogger("math_verify").addHandler(logging.NullHandler())


class Math:
    def __init__(self, require_box: bool) -> None:
        self.require_box = require_box
        math_reward(r"\boxed{\sqrt{8}}", r"2\sqrt{2}")  # the parser's first use is slow, and no sample's fault

    def __call__(self, without_reasoning: str, answer: Any, prompt: Any = None, finished: bool = True) -> float | None:
        return math_reward(without_reasoning, answer, prompt, require_box=self.require_box, finished=finished)

    def readable(self, gold: Any) -> bool:
        return read_gold(gold) is not None


def math_reward(
    completion: str, answer: Any, prompt: Any = None, *, require_box: bool = False, finished: bool = True
) -> float | None:
    """1 or 0. None when the gold answer cannot be read."""
    if (gold := read_gold(answer)) is None:
        return None
    wanted, question = _gold_number(gold), question_of(prompt)
    unit = COUNTED_IN.search(question)  # where the question counts in millions, "27 million" is also 27
    for text in [completion, *([re.sub(f" ?{unit[1]}s?", "", completion)] if unit else [])]:
        given = final_answer(text, wanted is not None, question, require_box, finished) or ""
        if given == gold:
            return 1.0
        # A list is right only if it spells one number in several ways: "1/2 or 0.5".
        items = [given] if "=" in given else _COMMA.split(given)
        if given and (all(_is_number(wanted, gold, item) for item in items) if wanted else _is_formula(gold, given)):
            return float(not _is_copied(given, question, bool(wanted)) or _compact(given) == _compact(gold))
    return 0.0


def read_gold(answer: Any) -> str | None:
    """The gold's final answer: what follows `####` (GSM8K), else its last box, else all of it.

    A list of one item is that item. A longer one may mean all of its items or any of them, so it is unreadable.
    """
    while isinstance(answer, list | tuple) and len(answer) == 1:
        answer = answer[0]
    if isinstance(answer, bool) or not isinstance(answer, str | int | float | Decimal):
        return None
    # A float's last digits are rounding error: 0.1 + 0.2 stands for 0.3.
    text = f"{answer:.15g}" if isinstance(answer, float) and not answer.is_integer() else str(answer)
    if not isinstance(answer, str):
        return text if len(text) <= MAX_ANSWER_LENGTH and _gold_number(text) else None  # NaN stands for an empty cell
    gold = (text.rpartition("####")[2] if "####" in text else boxed_answer(text) or text).strip()
    if item := re.fullmatch(r"\[(['\"])([^'\"]+)\1\]", gold):  # such a list in a CSV file
        gold = item[2].replace("\\\\", "\\")
    if len(gold) > MAX_ANSWER_LENGTH or _gold_number(gold):
        return gold if len(gold) <= MAX_ANSWER_LENGTH else None
    prose = re.search(r"[A-Za-z]{2,} [A-Za-z]{2,} ", _TEXT.sub("", gold))
    placeholder = gold.upper() in ("N/A", "NAN", "NULL") or not re.search(r"\w", gold)
    decimal_comma = re.fullmatch(r"-?0,\d{3}", gold)  # math-verify would read 0,125 as 125
    return None if prose or placeholder or decimal_comma or not _parse(gold) else gold


@lru_cache(maxsize=4096)
def _gold_number(gold: str) -> Number | None:
    return read_number(gold) or read_number(sole_value(gold, leading=True) or "")


def _is_number(wanted: Number, gold: str, given: str) -> bool:
    """A gold that is a number asks for a number or a closed form: 2^10 is 1024, but "5 + 7" is not 12."""
    if given.isdecimal():
        return same_number(Number(Fraction(int(given))), wanted)
    if (scale := conversion(given := undelimited(plain(given)), undelimited(plain(gold)))) is None:
        return False
    wanted = wanted._replace(value=wanted.value / scale)
    for value in _results(re.sub(f"{UNIT.pattern}$", "", given)):
        if (number := read_number(value)) and same_number(number, wanted):
            return True
        if not number and re.search("|".join([*_OPERATIONS, r"pi|exp|\be\b"]), value) and not _UNDONE.search(value):
            return not _SIDE_BY_SIDE.search(value) and _verified([_expression(wanted)], _parse(value))
    return False


def _results(text: str) -> list[str]:
    """What an answer comes to: the last side of an equation, and in "1/3 ≈ 0.33" also the exact value."""
    if not _EQUALS.search(text):
        return [text if read_number(text) or re.fullmatch(r"\d+!", text) else sole_value(text) or ""]
    *_, previous, sign, last = (piece.strip() for piece in _EQUALS.split(text))
    is_rounded = sign != "=" and (number := read_number(previous)) and number.is_fraction
    return [] if _NO_EQUATION.search(text) else [sole_value(last) or "", *([previous] if is_rounded else [])]


def _is_formula(gold: str, given: str) -> bool:
    words = undelimited(plain(gold))
    if _WORDS.fullmatch(words):  # or "listen" would be a product of letters, and equal "silent"
        return words.casefold() == undelimited(plain(given)).casefold()
    given = given.removeprefix("=").partition(r"\approx")[0].strip() or given.removeprefix(r"\approx")
    if _SIDE_BY_SIDE.search(plain(given)) and not _SIDE_BY_SIDE.search(plain(gold)) and not read_number(plain(given)):
        return False  # math-verify would add them
    if _verified(_parse(gold), _parse(given)):
        # math-verify passes over words, so "not x" is x to it.
        return not _WORDS_OR_LABEL.search(given) or sole_value(given) != "" or sole_value(gold) == ""
    bare = [(sole_value(side) or side) if _WORDS_OR_LABEL.search(side) else side for side in (gold, given)]
    return bare != [gold, given] and _verified(*map(_parse, bare))


def _expression(number: Number) -> Any:
    """A decimal stays a float, which math-verify compares to six places."""
    value = sympy.Rational(number.value.numerator, number.value.denominator)
    return value if value.is_integer or number.is_fraction else sympy.Float(value, 30)


@lru_cache(maxsize=4096)
def _parse(text: str) -> list[Any]:
    """[expression, its text], [text] where it is no expression, or nothing."""
    if (number := read_number(undelimited(plain(text)))) and not number.percent:
        return [_expression(number)]
    latex = re.sub(r"√(\d+)|(?<![\\a-z])sqrt ?\(([^()]+)\)", r"\\sqrt{\1\2}", " ".join(text.strip("$").split()))
    latex = re.sub(r"π|(?<![\\a-zA-Z])pi\b", r"\\pi ", latex)
    return parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)


def _verified(gold: list[Any], given: list[Any]) -> bool:
    """Numbers are first compared in proportion, which is fast. To math-verify, all tiny ones are equal."""
    if gold and given and all(isinstance(side, sympy.Expr) and side.is_number for side in (gold[0], given[0])):
        a, b = (side.doit().evalf(30) for side in (gold[0], given[0]))
        if a.is_finite and b.is_finite and abs(a - b) > 1e-3 * max(abs(a), abs(b)):
            return False
    return verify(gold, given, timeout_seconds=None)


def _is_copied(answer: str, question: str, numeric: bool) -> bool:
    """Whether an answer is a piece of the question, or the very calculation that it asks for."""
    value = undelimited(plain(answer)).rpartition("=")[2].strip()
    if not question or re.fullmatch(r"[-\d.,]*%?", value):
        return False
    asked = plain(question).replace(" squared", "^2").replace(" cubed", "^3")
    if _compact(value) in (_compact(side) for span in expressions(asked) for side in span.text.split("=")):
        return True
    if (words := re.match(r"[^\W\d_]{2,} .*\d", value)) or not numeric:  # "Simplify √242"
        return bool(words) and quotes(value, question)
    used, number = [signs for signs in _OPERATIONS if re.search(signs, value)], read_number(value)
    own, posed = ({*re.findall(r"\d+(?:\.\d+)?", side.replace(",", "")), "0", "1"} for side in (value, asked))
    # "84/7" for "Share 84 sweets among 7", but "3/4" may well be a result.
    is_calculation = used or (number and number.is_fraction and number.value.denominator == 1)
    return bool(is_calculation) and own <= posed and all(re.search(signs, asked) for signs in used)


def _compact(formula: str) -> str:
    """A formula's characters, without what may differ between two spellings of it."""
    text = re.sub(r"\\[dt]?frac\{(\w+)\}\{(\w+)\}", r"\1/\2", undelimited(plain(formula)))
    return re.sub(r"[\s{}]|(?<=\\)[dt](?=frac)", "", text.replace(r"\div", "/"))
