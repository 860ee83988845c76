"""The exact value of a number that is written out: one with no arithmetic left to do."""

import re
from fractions import Fraction
from typing import Literal, NamedTuple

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


class Number(NamedTuple):
    value: Fraction
    form: Literal["decimal", "fraction", "power"] = "decimal"
    operands: tuple[Fraction, ...] = ()  # the numbers that a fraction or a power of ten is written with
    percent: bool = False
    base: str | None = None  # with one, `value` is its digits read in base ten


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
        number = Number(
            (factor or [Fraction(1)])[0] * Fraction(10) ** int(power), "power", (*factor, Fraction(10), abs(power))
        )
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
