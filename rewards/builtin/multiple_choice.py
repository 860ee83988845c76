"""The `multiple_choice` reward."""

import re
from typing import Any

from rewards.builtin.conclusion import ADVERB, HEDGE, IS, MARKER, boxes, conclusions, denied, question_of, settled
from rewards.builtin.spelling import plain

_BOXED = "☐"  # stands for the opening of a box
_MARKUP = re.compile(r"""\\[()\[\]]|[*${}"“”]|(?<!\w)['‘](?=[A-Z]')|(?<=['‘][A-Z])'""")
_SMALL_LETTER = re.compile(rf"(?m)(?<!\w)\((?![ivx])[a-z]\)|(?:^|(?<=[:#s] )|(?<={_BOXED}))[a-z](?=\.? *$|\))")
# Not in a word or a formula. "A" and "I" also begin sentences, so only a word that links may follow them.
_LETTER = (
    r"(?P<open>(?i:option |choice |letter )?(?:[(\[] ?)?)(?<![\w'])(?P<letter>[{}])"
    r"(?![\w'^]|\(\w| ?(?:[=+<>]|/ ?\w|- ?[a-zA-Z]\b(?! [a-z])|\\(?:cdot|times|approx|propto)))"
    r"(?!(?<=[AI]) +(?!(?:or|and|because|since|as|is|which)\b)[a-z])(?P<close> ?[)\]]|[.:])?"
)
_APPROVED = (
    rf"(?i:(?: {ADVERB})?(?:{IS}| are| as)(?: {ADVERB}| the| my| only)* (?:correct|right|best|true|answer|one)\b)"
)
_VERB = r"(?:\w+n't|cannot|is|are|was|has|does|did|can|could|would|will|may|might|must|should|seems|looks|fails)\b"
_DISCUSSED = rf"(?!{_APPROVED})(?: +{_VERB}|(?i:[ .:,(-]*(?:wrong|incorrect)\b(?! [a-z])))"
_OTHERS = r"(?:(?:,|,? and|,? or) \(?[A-Z]\b\)?){0,9}"  # that the same is said of
_CHOOSES = (
    rf"(?:\b(?:I|we|so|to|{ADVERB})(?:'\w+| would| will| am)?|^)[, ]*(?:choose|pick|select|go(?:ing)? with|say):?"
)
_PLACES = [  # what precedes and follows a letter that is put forward, the weightiest first
    (_BOXED, ""),
    (rf"(?:{MARKER})(?:\s*{ADVERB})*", f"(?!{_DISCUSSED})"),
    (rf"\b(?:correct|right|best|my|final) \w+{IS}(?: {ADVERB})*|{_CHOOSES}", f"(?!{_DISCUSSED})"),
    ("", rf"(?=(?:(?<=[.)]) [^.\n]{{1,60}}?| \([^)\n]{{1,60}}\))?{_APPROVED})"),
    ("^", r"(?=(?:(?<=[.):]) [^\n]*)?\Z)"),
    (r"\A", f"(?!{_OTHERS}{_DISCUSSED})"),
    (
        rf"\b(?:so|hence|is|be|to|leaves|{ADVERB})\b,?|'s|[,→]|(?=option |choice |\(|[A-Z]\) )",
        r"(?=(?:[,(]|\B ?)[^.\n]{0,60}\W*\Z)",
    ),
]
_RULED_OUT = re.compile(r"\b(?:unlike|except|than|eliminat\w+|exclud\w+|reject\w*|rul\w+ out|if) $", re.IGNORECASE)


class MultipleChoice:
    def __init__(self, letters: str, first_index: int | None) -> None:
        self.letters, self.first_index = letters, first_index
        self.gold_advice = (
            f"A gold is one of the letters {letters}. If the golds are the options' numbers, set the reward's "
            "`first_index` to the number of the first option, 0 or 1."
            if first_index is None
            else f"With `first_index: {first_index}`, a gold is a number from {first_index} to "
            f"{first_index + len(letters) - 1}, or one of the letters {letters}."
        )
        self.letter = re.compile(letter := f"(?>{_LETTER.format(letters)})")
        self.places = [re.compile(rf"(?im:{before})\s{{0,9}}{letter}{after}") for before, after in _PLACES]

    def __call__(self, without_reasoning: str, answer: Any, prompt: Any = None, finished: bool = True) -> bool | None:
        gold = self._gold(answer)
        return None if gold is None else self.chosen(without_reasoning, prompt, finished) == gold

    def readable(self, gold: Any) -> bool:
        return self._gold(gold) is not None

    def _gold(self, answer: Any) -> str | None:
        while isinstance(answer, list | tuple) and len(answer) == 1:
            answer = answer[0]
        text = str(answer).strip().removesuffix(".0")  # pandas makes 2.0 of 2 in a column with a gap
        if self.first_index is not None and text.isdecimal():
            return dict(enumerate(self.letters, self.first_index)).get(int(text))
        found = re.fullmatch(rf"\(?([{self.letters}])(?:[.):](?:\s.*)?)?", text, re.IGNORECASE | re.DOTALL)
        return found[1].upper() if found else None

    def chosen(self, completion: str, prompt: Any = None, finished: bool = True) -> str | None:
        """The last letter in the weightiest place that has one, unless another is offered beside it.

        A text that was cut off has a choice only in a box or after a marker, and only where that has ended.
        """
        for text in conclusions(completion, question_of(prompt)):
            text = _bare(text if finished else text[: max(len(settled(text)), *(text.rfind(end) + 1 for end in ")}"))])
            labels = re.findall(rf"(?m)^ *\(?([{self.letters}])(?:[.)]|$)", text)
            lists_options = len(set(labels)) > 1 and labels[-1] not in labels[:-1]
            for rank, place in enumerate(self.places[: 2 if not finished else 4 if lists_options else None]):
                if found := [mention for mention in list(place.finditer(text))[-20:] if not _denied(text, mention)]:
                    several = rank == 3 and len({mention["letter"] for mention in found}) > 1
                    return None if several or self._has_rival(text, found[-1]) else found[-1]["letter"]
        return None

    def _has_rival(self, text: str, choice: re.Match[str]) -> bool:
        near = self.letter.finditer(text, max(choice.start("open") - 100, 0), choice.end() + 500)
        others = [other for other in near if other["letter"] != choice["letter"] and not _denied(text, other)]
        before, after = (
            [o for o in others if o.start() < choice.end()],
            [o for o in others if o.start() >= choice.end()],
        )
        if (before and _are_offered(text, before[-1], choice)) or (after and _are_offered(text, choice, after[0])):
            return True
        # The options written out: "A) 3 B) 5". A single full stop proves less, as in "B. Vitamin C. It heals".
        labels = {other["letter"] for other in after if _is_next_option(text, choice, other)}
        return len(labels) >= (2 if choice["close"] == "." and choice["letter"] != self.letters[0] else 1)


def _bare(text: str) -> str:
    for box in reversed(boxes(text)):
        held = _SMALL_LETTER.sub(lambda small: small[0].upper(), _MARKUP.sub("", plain(box.text)).strip())
        text = f"{text[: box.start]} {_BOXED}{held} {text[box.end :]}"
    return _SMALL_LETTER.sub(lambda small: small[0].upper(), _MARKUP.sub("", plain(text)).strip())


def _denied(text: str, mention: re.Match[str]) -> bool:
    before, after = text[: mention.start("open")][-50:].rstrip(_BOXED), text[mention.end("letter") :][:50]
    return denied(before, after) or bool(_RULED_OUT.search(before)) or after.lstrip(") ").startswith("?")


def _are_offered(text: str, left: re.Match[str], right: re.Match[str]) -> bool:
    """Whether both are candidates: "B | C" and "B or C", but not "B. C is too large" or "C. A, B and D are wrong"."""
    gap, after = text[left.end() : right.start("open")].rstrip(_BOXED), text[right.end() :][:99].partition("\n")[0]
    new_sentence = left["close"] == "." or re.match(r"[.\n]", gap)
    if re.match(r" \w+ (?:equally|just as|also) (?:be )?(?:likely|possible|plausible|correct|right)", after):
        return True
    if re.match(rf"{_OTHERS if new_sentence else ''}{_DISCUSSED}|.{{0,6}}\bI[IV]\b", after):
        return False
    if re.fullmatch(rf"(?i)(?:[^\n]{{0,80}}|\s*)\b(?:{HEDGE}|also),? +", gap):
        return True
    # After a full stop, a letter that a word follows begins a sentence or a name: "B. E. coli".
    goes_on = re.search(r"\w", after) if "\n" in gap else new_sentence and re.match(r" (?!or\b|and\b)[a-z]", after)
    return bool(re.fullmatch(r"(?:[\W_]|\band\b)*", gap)) and not goes_on


def _is_next_option(text: str, choice: re.Match[str], other: re.Match[str]) -> bool:
    """Whether both are labels of one style, each before the text of its option, which is not judged."""
    gap, after = text[choice.end() : other.start()], text[other.end() :][:200].partition("\n")[0]
    alike = choice["close"] and choice.group("open", "close") == other.group("open", "close") and "\n\n" not in gap
    judged = re.search(rf"^{_DISCUSSED}|\b(?:wrong|incorrect|not)\b", after) or re.search(r"\b(?:but|as|while) $", gap)
    return bool(alike and re.search(r"\w", gap.partition("\n")[0]) and after.strip(" .") and not judged)
