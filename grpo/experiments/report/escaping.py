"""Plain text as LaTeX and as Markdown, so that it is shown as it is and never read as markup."""

import itertools
import re
import unicodedata

_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon phi chi psi"
_COMMANDS = {
    "\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "`": "textasciigrave",
    "<": "textless", ">": "textgreater", "|": "textbar", "…": "dots", "\N{EN DASH}": "textendash", "—": "textemdash",
    "ß": "ss", "æ": "ae", "Æ": "AE", "œ": "oe", "Œ": "OE", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L",
}  # fmt: skip
_MATHS = {
    **dict(zip("αβγδεζηθικλμνξπρστυφχψ", _GREEK.split(), strict=True)),
    **dict(zip("ωΓΔΘΛΞΠ", ("omega", "Gamma", "Delta", "Theta", "Lambda", "Xi", "Pi"), strict=True)),
    **dict(zip("ΣΦΨΩ±×≤≥", ("Sigma", "Phi", "Psi", "Omega", "pm", "times", "leq", "geq"), strict=True)),
}
_LATEX = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # or the end of the row before would take them for its options
    **{sign: f"\\{name}{{}}" for sign, name in _COMMANDS.items()},
    **{sign: f"$\\{name}$" for sign, name in _MATHS.items()},
    '"': r"\texttt{\char34}",  # the default text font has none
}
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
LONGEST_WORD = 12  # characters. A line may break within a longer one.
_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~^&$#]|:(?=//)|(?<=www)\.|(?<!\w)@")


def one_line(text: str) -> str:
    """Spells out line breaks and other characters that cannot be seen, as Python does."""
    return "".join(sign if sign.isprintable() else repr(sign)[1:-1] for sign in text)


def code_point(sign: str) -> str:
    """What stands in for a character that a font lacks, so that two names can still be told apart."""
    return f"[U+{ord(sign):04X}]"


def markdown(text: str) -> str:
    """For a table's cell or the inside of a paragraph."""
    return _MARKDOWN.sub(r"\\\g<0>", one_line(text))


def latex(text: str) -> str:
    """It needs no package."""
    return " ".join(map(_latex_word, unicodedata.normalize("NFC", one_line(text)).split(" ")))


def _latex_word(word: str) -> str:
    parts, unbroken = [], 0
    for sign, following in itertools.pairwise(word + " "):
        parts.append(_latex_sign(sign) + "{}" * (sign == following and sign in "-',"))  # two would make a ligature
        unbroken = 0 if sign == "-" else unbroken + 1  # TeX breaks after a hyphen by itself
        is_end = following in " .,;:)" and unbroken < 2 * LONGEST_WORD
        is_joint = sign in ",=/_" or (sign == "." and following.isalpha())
        if len(word) > LONGEST_WORD and not is_end and (is_joint or unbroken >= LONGEST_WORD):
            parts.append(r"\allowbreak{}")
            unbroken = 0
    return "".join(parts)


def _latex_sign(sign: str) -> str:
    if sign.isascii() or sign in _LATEX:
        return _LATEX.get(sign, sign)
    letter, *accents = list(unicodedata.normalize("NFD", sign))
    if letter.isascii() and letter.isalpha() and len(accents) == 1 and accents[0] in _ACCENTS:
        return f"\\{_ACCENTS[accents[0]]}{{{letter}}}"
    # pdfLaTeX stops at a character that it does not know. XeLaTeX and LuaLaTeX, which have \Umathchar, take any.
    return rf"\ifdefined\Umathchar{{}}{sign}\else{{{code_point(sign)}}}\allowbreak\fi{{}}"
