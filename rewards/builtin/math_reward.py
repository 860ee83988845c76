"""The `math` reward: is the final answer mathematically equal to the gold one?"""

import logging
import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import pairwise
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from rewards.builtin.expressions import Number, expressions, plain, read_number, same_number, undelimited
from rewards.builtin.final_answer import (
    MAX_ANSWER_LENGTH,
    boxed_answer,
    conclusion,
    final_answer,
    question_of,
    quotes,
    sole_value,
)

_TEXT = re.compile(r"\\(?:text|textbf|mathbf|mathrm|mbox)\{[^{}]*\}")
_WORDS_OR_LABEL = re.compile(r"\\text|\\mbox|\\mathrm|(?<![\\{a-zA-Z])[a-zA-Z]{3}|^\([A-E]\)| \([a-z]{2}\)$")
_WORDS = re.compile(r"[A-Za-z]{3,}(?: [A-Za-z]+)*")
_COMMA = re.compile(r"(?<!\\), (?![a-z]{2})")
_EQUALS = re.compile(r"(=|\\approx)")
_NO_EQUATION = re.compile(r"[<>]|!=|\\(?:[lgn]eq?|pm)\b|\b(?:or|not)\b|=.*(?:;|,\D|\band\b).*=")
_NUMERAL = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")
_SIDE_BY_SIDE = re.compile(r"(?<![\w^_\\])\d+ \d+(?![\d/])")
# Symbols are units where LaTeX sets them upright. In italics they may be variables.
_UPRIGHT = re.compile(r"\\(?:text|mathrm|rm|mbox|Omega|mu)")
_SYMBOL = r"(?:\\mu ?|[pnmckMG] ?)?(?:mol|rad|min|Hz|Pa|Wb|eV|\\Omega|[mgshAKNJWCVFSTHL])(?: ?\^ ?\{?-?\d\}?)?"
_UNIT = re.compile(rf"(?<=[\d}}])[ {{]*(?:{_SYMBOL}(?:[ /(){{}}]|\\cdot){{0,6}}){{1,5}}$")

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
    completion: str,
    answer: Any,
    prompt: Any = None,
    *,
    require_box: bool = False,
    finished: bool = True,
) -> float | None:
    """1 or 0. None when the gold answer cannot be read."""
    gold = read_gold(answer)
    if gold is None:
        return None
    wanted, question = _gold_number(gold), question_of(prompt)
    text = conclusion(completion, prompt)
    given = final_answer(text, wanted is not None, question, require_box, finished)
    if given is None or (_quotes_with_words(given, question) and _compact(given) != _compact(gold)):
        return 0.0
    if wanted is None:
        return float(_is_formula(gold, given, question))
    # A list is right only if it spells one number in several ways: "1/2 or 0.5".
    items = [given] if "=" in given else _COMMA.split(given)
    return float(all(_is_number(wanted, item, question) for item in items))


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
    if not gold or len(gold) > MAX_ANSWER_LENGTH:
        return None
    if _gold_number(gold) is not None:
        return gold
    prose = re.search(r"[A-Za-z]{2,} [A-Za-z]{2,} ", _TEXT.sub("", gold))
    placeholder = gold.upper() in ("N/A", "NAN", "NULL") or not re.search(r"\w", gold)
    decimal_comma = re.fullmatch(r"-?0,\d{3}", gold)  # math-verify would read 0,125 as 125
    return None if prose or placeholder or decimal_comma or not _parse(gold) else gold


@lru_cache(maxsize=4096)
def _gold_number(gold: str) -> Number | None:
    return read_number(gold) or read_number(sole_value(gold, leading=True) or "")


def _is_number(wanted: Number, given: str, question: str) -> bool:
    """A gold that is a number asks for a number: "5 + 7" is not 12, and 2^10 is not 1024."""
    if _UPRIGHT.search(given):
        given = _UNIT.sub("", undelimited(plain(given)), count=1)
    for value in _results(given):
        if number := read_number(value):
            copied = number.operands and number.operands != wanted.operands and _question_asks_for(question, number)
            if same_number(number, wanted) and not copied:
                return True
        elif wanted.value.denominator > 1 and wanted.form != "fraction" and _rounds_to(wanted, value, question):
            return True
    return False


def _results(given: str) -> list[str]:
    """What an answer comes to: the last side of an equation, and in "1/3 ≈ 0.33" also the exact value."""
    if not _EQUALS.search(given) and "≈" not in given:
        return [given if read_number(given) else sole_value(given) or ""]
    text = undelimited(plain(given))
    if _NO_EQUATION.search(text) or not _EQUALS.search(text):
        return []
    *_, previous, sign, last = (piece.strip() for piece in _EQUALS.split(text))
    is_rounded = sign != "=" and (number := read_number(previous)) and number.form == "fraction"
    return [sole_value(last) or "", *([previous] if is_rounded else [])]


def _rounds_to(wanted: Number, formula: str, question: str) -> bool:
    """A decimal gold may stand for an irrational number, which has no spelling but a formula."""
    if not re.search(r"sqrt|pi|ln|log|sin|cos|tan|exp|\be\b", formula) or _question_has_formula(question, formula):
        return False
    parsed = _parse(formula)
    exact = parsed and isinstance(parsed[0], sympy.Expr) and parsed[0].doit().is_Number
    return not exact and _verified([_expression(wanted)], parsed)


def _is_formula(gold: str, given: str, question: str) -> bool:
    words = undelimited(plain(gold))
    if _WORDS.fullmatch(words):  # or "listen" would be a product of letters, and equal "silent"
        return words.casefold() == undelimited(plain(given)).casefold()
    if _compact(given) != _compact(gold) and _question_has_formula(question, given):
        return False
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
    return value if value.is_integer or number.form == "fraction" else sympy.Float(value, 30)


@lru_cache(maxsize=4096)
def _parse(text: str) -> list[Any]:
    """[expression, its text], [text] where it is no expression, or nothing."""
    if (number := read_number(undelimited(plain(text)))) and not number.percent:
        return [_expression(number)]
    latex = re.sub(r"√(\d+)|(?<![\\a-z])sqrt ?\(([^()]+)\)", r"\\sqrt{\1\2}", " ".join(text.strip("$").split()))
    latex = re.sub(r"π|(?<![\\a-zA-Z])pi\b", r"\\pi ", latex)
    return parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)


def _verified(gold: list[Any], given: list[Any]) -> bool:
    return verify(gold, given, timeout_seconds=None) and not _differ_in_ratio(gold[0], given[0])


def _differ_in_ratio(left: Any, right: Any) -> bool:
    """math-verify's tolerance is absolute, so it takes all tiny numbers to be equal."""
    if not all(isinstance(side, sympy.Expr) and side.is_number for side in (left, right)):
        return False
    a, b = (side.doit().evalf(30) for side in (left, right))
    if not (a.is_finite and b.is_finite):
        return False
    size = max(abs(a), abs(b))
    return bool(size < 1e-3 and abs(a - b) > 1e-3 * size)


def _quotes_with_words(answer: str, question: str) -> bool:
    """Whether an answer is a piece of the question that has words before its formula: "Simplify √242"."""
    text = plain(answer)
    first = next(iter(expressions(text)), None) if question and not text.isdecimal() else None
    return bool(first and re.search(r"[^\W\d_]{2}", text[: first.start]) and quotes(text, question))


def _question_has_formula(question: str, formula: str) -> bool:
    """Whether the formula is one of the question's own, or a side of one of its equations."""
    sides = (side for span in expressions(plain(question)) for side in span.text.split("="))
    return _compact(formula) in map(_compact, sides)


def _question_asks_for(question: str, number: Number) -> bool:
    """Whether a fraction or a power of ten is the very calculation that the question asks for."""
    question = plain(question)
    numerals = [Fraction(numeral.replace(",", "")) for numeral in _NUMERAL.findall(question) if len(numeral) < 100]
    if number.form == "power":
        return number.operands[-2:] in set(pairwise(numerals)) and set(number.operands) <= set(numerals)
    if number.value.denominator == 1:  # "84/7" for "Share 84 sweets among 7", but "3/4" may well be a result
        return set(number.operands) <= set(numerals)
    written = (read_number(span.text.replace(r"\div", "/").strip("= ")) for span in expressions(question))
    return any(other and (other.operands, other.value) == (number.operands, number.value) for other in written)


def _compact(formula: str) -> str:
    """A formula's characters, without the spaces and braces that may differ between two spellings of it."""
    return re.sub(r"[\s{}]|(?<=\\)[dt](?=frac)", "", undelimited(plain(formula)))
