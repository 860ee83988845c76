"""Units of measurement: where one follows a number, and how large it is beside another."""

import re
from collections import Counter
from fractions import Fraction
from typing import Any

_KINDS: list[dict[str, Any]] = [  # the units of one kind, by their spellings, with their sizes
    {"m meter metre 米": 1, "公里": 1e3, "inch inches": 0.0254, "ft foot feet": 0.3048, "mi mile": 1609.344},
    {"g gram 克": 1, "公斤": 1e3, "tonne 吨": 1e6, "oz ounce": 28.349523125, "lb lbs pound": 453.59237},
    {"s sec second 秒": 1, "min minute 分钟": 60, "h hr hrs hour 小时": 3600, "day 天": 86400, "week": 604800},
    *({"month": 1, "year": 12}, {"cent": 1, "dollar": 100}, {"l L liter litre 升": 1, "gallon": 3.785411784}),
    *({names: 1} for names in ("N newton", "J joule", "W watt", "V volt", "\\Omega ohm", "degC Celsius", "K kelvin")),
    *({names: 1} for names in ("degF Fahrenheit", "Hz", "Pa", "Wb", "eV", "mol", "rad", *"ACFSTH")),
]
_PREFIXES = {9: "G", 6: "M mega", 3: "k kilo 千", -2: "c centi 厘", -3: "m milli 毫", -6: "\\mu μ micro", -9: "n"}
_SIZES = {name: (kind, size) for kind, of in enumerate(_KINDS) for names, size in of.items() for name in names.split()}
_POWERS = {name: power for power, names in _PREFIXES.items() for name in names.split()}
_PREFIX, _NAME = ("|".join(map(re.escape, sorted(names, key=len, reverse=True))) for names in (_POWERS, _SIZES))
_FACTOR = (
    rf"(/ ?|per )?(?:degrees? )?(square |sq\.? |cubic |平方|立方)?(?:({_PREFIX})(?: (?=\\)|(?<=mu) )?)??({_NAME})"
    r"(?:(?<=[a-z]{3})s)?(?![a-zA-Z])(?: ?\^ ?\{?(-?\d)\}?)?"
)
# A capital letter that touches a number is a factor, as in 2T.
UNIT = re.compile(rf"(?<=[\d}}])(?![A-Z]\b)(?:(?:[ (){{]|\\cdot){{0,6}}(?:{_FACTOR}|[mk]ph\b)){{1,5}}[)}}]?")


def conversion(given: str, gold: str) -> Fraction | None:
    """What turns the last quantity of a `plain` text into the gold's unit: 1 without two units, None if none can."""
    if not (wanted := UNIT.search(gold)) or not (found := list(UNIT.finditer(given))):
        return Fraction(1)
    unit = found[-1][0] if re.search("/|per |ph|-", wanted[0]) else found[-1][0].partition(" per ")[0]
    (kinds, size), (wanted_kinds, wanted_size) = _measure(unit), _measure(wanted[0])
    return size / wanted_size if kinds == wanted_kinds else None


def _measure(unit: str) -> tuple[Counter[int], Fraction]:
    kinds, size = Counter[int](), Fraction(1)
    for per, shape, prefix, name, raised in re.findall(_FACTOR, unit.replace("mph", "mi/h").replace("kph", "km/h")):
        power = int(raised or (3 if shape in ("cubic ", "立方") else 2 if shape else 1)) * (-1 if per else 1)
        kinds[_SIZES[name][0]] += power
        size *= (Fraction(str(_SIZES[name][1])) * Fraction(10) ** _POWERS.get(prefix, 0)) ** power
    return kinds, size
