"""The `math` reward: is the final answer mathematically equal to the gold one?"""

import logging
import re
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

from rewards.builtin.final_answer import NUMBER, boxed_answer, conclusion, final_answer

MAX_ANSWER_LENGTH = 1000
_PLAIN_NUMBER = re.compile(rf"[-+]?{NUMBER}(?:[eE][-+]?\d{{1,3}})?")
_DECORATION = re.compile(r"\\(?:text|textbf|mathbf|mathrm|mbox)\{([^{}]*)\}")
_DRESS = re.compile(r"\\?[$€£¥]|^\*+|\*+$|\\[!, ]|°|\^\{?\\circ\}?")
# "18 eggs" is 18, but "18 million" and "2 pi" are other numbers.
_UNIT = re.compile(
    r"(?:\s+(?!hundred|thousand|[a-z]+illion|dozen|percent|pi\b|[abxyz]+\b)[a-z]{2,}(?:\^[23])?)*\.?$", re.I
)
_CANDIDATES = re.compile(r"[<>!]=|±|\\pm\b|\bor\b|[\d$](?:[,;] | and )|=.*[,;].*=")
_MAGNITUDES = {"thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_WORDS = re.compile(r"[A-Za-z]{3,}(?: [A-Za-z]+)*")
_SUM_TO_DO = re.compile(r"[\d)]\s*(?:[-+*×÷]|x |\\times|\\cdot|\\div)\s*[$(]*\d")

# math-verify's own time-outs are off, which it warns of. They are signals, which reach no big-number arithmetic,
# and they would score a sample 0 without a word. The deadline of the reward's process holds instead.
logging.getLogger("math_verify").addHandler(logging.NullHandler())


class Math:
    def __init__(self, require_box: bool) -> None:
        self.require_box = require_box
        math_reward(r"\boxed{\sqrt{8}}", r"2\sqrt{2}")  # the parser's first use is slow, and no sample's fault

    def __call__(self, completion: str, answer: Any) -> float | None:
        return math_reward(completion, answer, require_box=self.require_box)

    def readable(self, gold: Any) -> bool:
        return read_gold(gold) is not None


def math_reward(completion: str, answer: Any, *, require_box: bool = False) -> float | None:
    """1 or 0. None when the gold answer cannot be read."""
    gold = read_gold(answer)
    if gold is None:
        return None
    completion = conclusion(completion)
    given = boxed_answer(completion) if require_box else final_answer(completion, _number(gold) is not None)
    return float(given is not None and len(given) <= MAX_ANSWER_LENGTH and _equal(gold, given))


def read_gold(answer: Any) -> str | None:
    """The gold's final answer: what follows `####` (GSM8K), else its last box, else all of it."""
    if isinstance(answer, bool) or not isinstance(answer, str | int | float | Decimal):
        return None
    text = str(answer)
    if not isinstance(answer, str):
        return text if _number(text) is not None else None  # NaN stands for an empty cell
    gold = (text.rpartition("####")[2] if "####" in text else boxed_answer(text) or text).strip()
    if not gold or len(gold) > MAX_ANSWER_LENGTH:
        return None
    if _number(gold) is not None:
        return gold
    prose = re.search(r"[A-Za-z]{2,} [A-Za-z]{2,} ", _DECORATION.sub("", gold))
    placeholder = gold.upper() in ("N/A", "NAN", "NULL") or not re.search(r"\w", gold)
    return None if prose or placeholder or not _parse(gold) else gold


def _undecorated(text: str) -> str:
    return " ".join(_DECORATION.sub(r" \1 ", text).split())


def _number(text: str) -> Fraction | None:
    """The exact value of an ordinary number, however it is dressed: `$1,250.00`, `\\text{01250}`."""
    amount, _, word = _undecorated(text).rpartition(" ")
    if word in _MAGNITUDES and (value := _number(amount)) is not None:
        return value * _MAGNITUDES[word]
    bare = _UNIT.sub("", _DRESS.sub("", _undecorated(text)).strip(), count=1).replace("{,}", ",")
    return Fraction(bare.replace(",", "")) if _PLAIN_NUMBER.fullmatch(bare) else None


@lru_cache(maxsize=4096)
def _parse(text: str) -> list[Any]:
    """[expression, its text], [text] where it is no expression, or nothing."""
    number = _number(text)
    if number is not None:  # a decimal stays a float, which math-verify compares to six places
        value = sympy.Rational(number.numerator, number.denominator)
        return [value if number.denominator == 1 else sympy.Float(value, 30)]
    latex = re.sub(r"^(\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", " ".join(text.strip("$").split()))  # 2 1/2
    latex = re.sub(r"√(\d+)", r"\\sqrt{\1}", latex).replace("π", r"\pi")
    return parse(f"\\boxed{{{latex}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)


def _equal(gold: str, given: str) -> bool:
    wanted = _number(gold)
    if wanted is not None:
        if _CANDIDATES.search(_undecorated(given)):
            return False
        given = given.rpartition("=")[2]
        if (value := _number(given)) is not None:
            return value == wanted
        if _SUM_TO_DO.search(given) and "10^" not in given:  # repeating the question, "5 + 7", is no answer to it
            return False
    if _WORDS.fullmatch(_undecorated(gold)):  # or "listen" would be a product of letters, and equal "silent"
        return _undecorated(gold).casefold() == _undecorated(given).casefold()
    left, right = _parse(gold), _parse(given)
    return verify(left, right, timeout_seconds=None) and not _differ_in_ratio(left[0], right[0])


def _differ_in_ratio(left: Any, right: Any) -> bool:
    """math-verify's tolerance is absolute, so it takes all tiny numbers to be equal."""
    if not all(isinstance(side, sympy.Expr) and side.is_number for side in (left, right)):
        return False
    a, b = (side.doit().evalf(30) for side in (left, right))
    if not (a.is_finite and b.is_finite):
        return False
    size = max(abs(a), abs(b))
    return bool(size < 1e-3 and abs(a - b) > 1e-3 * size)
