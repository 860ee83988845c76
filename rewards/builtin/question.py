"""Telling what a completion has only copied from its question."""

import re
from fractions import Fraction
from itertools import pairwise
from typing import Any

from rewards.builtin.expressions import expressions, plain, undelimited
from rewards.builtin.numerals import Number, read_number

_PIECE = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d_]+|[-+*/^=]")
_NUMERAL = re.compile(r"\d+(?:,\d{3})*(?:\.\d+)?")


def question_of(prompt: Any) -> str:
    """A text prompt, or the last user message. Earlier messages are instructions and worked examples."""
    if isinstance(prompt, list):
        prompt = next((message.get("content") for message in reversed(prompt) if message.get("role") == "user"), None)
    return prompt if isinstance(prompt, str) else ""


def repeats(text: str, question: str) -> bool:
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


def quotes_with_words(answer: str, question: str) -> bool:
    """Whether an answer is a piece of the question that has words before its formula: "Simplify √242"."""
    text = plain(answer)
    first = next(iter(expressions(text)), None) if question and not text.isdecimal() else None
    return bool(first and re.search(r"[^\W\d_]{2}", text[: first.start]) and quotes(text, question))


def poses_formula(question: str, formula: str) -> bool:
    """Whether the formula is one of the question's own, or a side of one of its equations."""
    sides = (side for span in expressions(plain(question)) for side in span.text.split("="))
    return compact(formula) in map(compact, sides)


def poses_number(question: str, number: Number) -> bool:
    """Whether a fraction or a power of ten is the very calculation that the question asks for."""
    question = plain(question)
    numerals = [Fraction(numeral.replace(",", "")) for numeral in _NUMERAL.findall(question) if len(numeral) < 100]
    if number.form == "power":
        return number.operands[-2:] in set(pairwise(numerals)) and set(number.operands) <= set(numerals)
    if number.value.denominator == 1:  # "84/7" for "Share 84 sweets among 7", but "3/4" may well be a result
        return set(number.operands) <= set(numerals)
    written = (read_number(span.text.replace(r"\div", "/").strip("= ")) for span in expressions(question))
    return any(other and (other.operands, other.value) == (number.operands, number.value) for other in written)


def compact(formula: str) -> str:
    """A formula's characters, without the spaces and braces that may differ between two spellings of it."""
    return re.sub(r"[\s{}]|(?<=\\)[dt](?=frac)", "", undelimited(plain(formula)))
