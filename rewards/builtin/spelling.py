"""Gives a text one spelling for each sign and number, whatever its typography and whether it is English or Chinese."""

import re
import unicodedata
from decimal import Decimal
from functools import lru_cache
from typing import Any

_RAISED = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺", "0123456789-+")
_SIGNS = str.maketrans(
    {chr(wide): chr(wide - 0xFEE0) for wide in range(0xFF01, 0xFF5F)}
    | dict.fromkeys("\u2212\u2013", "-")
    | dict.fromkeys("\u00a0\u2009\u202f\t", " ")
    | dict.fromkeys("€£¥₹`\r", "")
    | {"×": r"\times ", "·": r"\cdot ", "⋅": r"\cdot ", "÷": "/", "\u2044": "/", "±": r"\pm ", "≈": r"\approx "}
    | {"π": r"\pi ", "∞": r"\infty ", "≠": r"\ne ", "≤": r"\le ", "≥": r"\ge ", "\u222a": r"\cup ", "’": "'"}
    | {
        "，": ", ",
        "、": ", ",
        "。": ". ",
        "：": ": ",
        "；": "; ",
        "！": ". ",
        "？": "? ",
        "（": " (",
        "【": " ",
        "】": ": ",
    }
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
CHINESE_MAGNITUDE = "[十百千万亿]{1,3}(?![米克瓦卡分])"  # 千米 is a kilometre
_FONTS = "text(?:bf|it|rm|sf|tt|normal)?|math(?:bf|rm|it|sf|tt)|mbox|boldsymbol|bf|bm|underline"


def _unwrapped(styled: re.Match[str]) -> str:
    """What a font command holds, set off by spaces except from a dollar sign, which must touch its formula."""
    left, right = (styled.string[max(at, 0) : at + 1] for at in (styled.start() - 1, styled.end()))
    return ("" if left == "$" else " ") + styled[1].strip() + ("" if right in "$.," else " ")


def _temperature(degrees: re.Match[str]) -> str:
    return f" deg{degrees[1]}" if degrees[1] else ""


def _in_digits(number: re.Match[str]) -> str:
    """A number with Chinese magnitudes, such as 1亿2000万. One that is larger than those before it multiplies them."""
    terms: list[Decimal] = []
    for digits, sign in re.findall(r"([\d.]*) ?([十百千万亿])", number[0]):
        size = int(unicodedata.numeric(sign))
        smaller = sum([term for term in terms if term < size], Decimal(digits or 0))
        terms = [*(term for term in terms if term >= size), smaller * size]
    return f"{(sum(terms) + Decimal(number['units'] or 0)).normalize():f}"


# Each rewrite is tried only on a text that holds one of its characters, which keeps ordinary prose fast.
_REWRITES = [
    (frozenset(characters), re.compile(pattern), replacement)
    for characters, pattern, replacement in (
        ("<", r"<<[^<>\n]{0,200}>>", ""),  # GSM8K's calculator notes
        ("<", r"</?[A-Za-z][A-Za-z_]{0,20}>|<\|\w{1,30}\|>", " "),
        ("-", r"pages \d+-(?=\d)", "pages "),  # this hyphen is neither a sign nor a subtraction
        ("\\", rf"\\(?:{_FONTS}) ?\{{([^{{}}]*)\}}", _unwrapped),
        ("\\", rf"\\(?:{_FONTS}|left|right|displaystyle|[lL]arge|LARGE|[hH]uge)(?![a-zA-Z])", ""),
        ("^", r"(?<=\d)\^(?:\{ ?(st|nd|rd|th) ?\}| (st|nd|rd|th)\b)", r"\1\2"),
        ("\\{", r",\\! ?|\{,\}", ","),
        ("\\", r"\\[$!]|\\(?=%)|\\boxed(?= +\d)|\\(?:text)?color\{\w+\}|\\(?:begin|end)\{align\w*\*?\}", ""),
        ("\\~", r"(?<!\\)\\[,;: ]|\\q?quad\b|~", " "),
        ("\\°", r"(?:°|\^ ?\\circ|\^\{\\circ\}|\\degree)(?: {0,3}([CF])\b)?", _temperature),
        (">\\", r"[-=]>|\\(?:[Rr]ightarrow|implies|therefore)\b", "→"),
        ("*", r"(?<=[\d)])(?:\*\*| \*\* )(?=\d)|(?<=\b10)\*\*(?=\(?-\d)", "^"),
        ("*_", r"\*\*+|__+", ""),
        ("*_", r"(?<![\w)}])([*_])(\S[^*_\n]{0,40}?)\1(?![\w(])", r"\2"),
        ("[(", r"(?:(?<=[(\[]-)|(?<=,)|(?<=, ))inf(?:inity)?(?=,|\))", r"\\infty"),
        ("U", r"(?<=[)\]]) ?U ?(?=[(\[])", r" \\cup "),
        ("√", r"√ ?(\d+(?:\.\d+)?|\([^()]{1,40}\)|[a-z])", r"\\sqrt{\1}"),
        # Chinese is put into the English words that the rules for answers know.
        ("十百千万亿", rf"(?:(?<![\d.])\d{{1,20}}(?:\.\d+)? ?{CHINESE_MAGNITUDE}){{1,5}}(?P<units>\d*)", _in_digits),
        (
            "分",
            r"(?:百|(\d{1,20}))分之(\d+(?:\.\d+)?)",
            lambda part: f"{part[2]}/{part[1]}" if part[1] else f"{part[2]}%",
        ),
        ("负", r"负(?=\d)", " -"),
        ("错不", r"(?:[是项]|选项)?(?:错误?的?|不正确的?|不对|不是正确答案|不符合题意)(?![一-鿿])", " is wrong"),
        ("不非排", r"[并绝]?不(?:可?能|应该?|会)?(?:是|为|等于|选择?)|[而并]非|排除", " not "),
        ("或可也", r"或[者许]?是?|也?可能是|也许是|还是", " or "),
        ("答", r"(?:正确的?|最终的?)?答(?:案?:|案(?= not| or|\s*$)|案[应该当就即]*[是为选]:?)", " final answer is "),
        ("选", r"正确的?选项[是为]", " correct option is "),
        ("正对符", r"(?:选项|项)?是?(?:正确|对的|符合题意)", " is correct "),
        ("选", r"选项", " option "),
        ("选", r"(?<!如果)(?<!若)选择?", " I choose "),
        ("于过到", r"[大小多少高低]于|超过|不到", " more than "),
        ("方半多左", r"的(?:平方|立方|一半)|(?<=\d)多(?!少)", " plus "),
        ("约", r"大?约[为是]?", " about "),
        ("和与", r"[和与](?=[ \\\dA-Z])", " and "),
        ("因由", r"因为|由于", " because "),
        ("以此故是", r"所以|因此|故|是(?= ?[A-Z])", " so "),
        ("验", r"验算|检验|验证", " check "),
    )
]
_SPOKEN = re.compile(rf" (?<=[\d)}}$] )(?:({'|'.join(_OPERATOR_WORDS)})(?= [-$(\\]*\d)|per ?cent\b)")
_MARKS = frozenset().union(*(characters for characters, _, _ in _REWRITES))
_DELIMITERS = re.compile(r"\$|(?<!\\)\\[()\[\]]")


def plain(text: str) -> str:
    """The text without its typography, and with one spelling for each sign."""
    if not text or text.isdecimal():
        return text
    if not text.isascii() or "`" in text or "\r" in text or "\t" in text:
        text = re.sub("[⁰¹²³⁴⁵⁶⁷⁸⁹⁻⁺]+", lambda raised: f"^{{{raised[0].translate(_RAISED)}}}", text).translate(_SIGNS)
    if marks := _MARKS.intersection(text):
        for _, pattern, replacement in _rewrites(marks):
            text = pattern.sub(replacement, text)
    if not text.isascii():
        text = re.sub(r"(?<=[一-鿿])(?=[A-Za-z])|(?<=[A-Za-z])(?=[一-鿿])", " ", text)
    if "  " in text:
        text = re.sub("  +", " ", text)
    if "egative " in text or "is minus " in text:
        text = re.sub(r"\b(?:[Nn]egative|(?<=is )minus) (?=\d)", "-", text)
    if " over " in text:  # "3 over 4" is a fraction, and "$30 over 4 days" is not
        text = re.sub(r"(?<=\d) over (?=\d+(?:[.,]?$|[.,]\s|\n))", "/", text)
    return _SPOKEN.sub(lambda spoken: f" {_OPERATOR_WORDS[spoken[1]]}" if spoken[1] else "%", text)


@lru_cache(maxsize=1024)
def _rewrites(marks: frozenset[str]) -> list[Any]:
    return [rewrite for rewrite in _REWRITES if not marks.isdisjoint(rewrite[0])]


def undelimited(text: str) -> str:
    """The text on one line, without the signs that open and close a formula."""
    return " ".join(_DELIMITERS.sub("", text).split())
