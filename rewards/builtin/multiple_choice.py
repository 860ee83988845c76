"""The `multiple_choice` reward."""

import re
from typing import Any

from rewards.builtin.expressions import plain
from rewards.builtin.final_answer import HEDGE_WORDS, MAX_ANSWER_LENGTH, boxed_answer, boxes, conclusion, settled

_MARKERS = [  # in order of weight
    re.compile(rf"{words}(?:\s+(?:is|(?:would|should|must|will) be)\b\s*:?|\s*[:=]){more}", re.IGNORECASE)
    for words, more in ((r"\banswer", "|####"), (r"\b(?:correct|right|best) (?:option|choice)", ""))
]
_REJECTED = re.compile(r"(?:\b(?:wrong|incorrect)|(?:\bnot|n't) (?:think|believe)(?: that)? the(?: \w+)?) $", re.I)
_MARKUP = re.compile(r"""\\[()\[\]]|[*${}"“”]|(?<!\w)['\u2018](?=[A-Z]')|(?<=['\u2018][A-Z])'""")
_FORMULA = re.compile(r"[A-Z] ?(?:/ ?\w|- ?[a-zA-Z]\b(?! [a-z]))")
_SMALL_LABEL = re.compile(r"\([a-z]\)")
_MORE_LETTERS = re.compile(r"(?:(?:,|,? and|,? or) \(?[A-Z]\b\)?)*")
_RULED_OUT = re.compile(r"(?:\bnot|n't|\bcannot)(?: be)? (?:\(?[A-Z]\)?,? )+or $")
_VERB = r"(?:is|are|was|has|does|did|can|could|would|will|may|might|must|should|seems|looks|fails)\b"
# A letter that a sentence is about is chosen only if the sentence says so.
_DISCUSSED = re.compile(
    rf" +(?:\w+n't|cannot|{_VERB}(?! (?:be )?(?:the |my )?(?:most |only )?(?:correct|right|best|true|answer)\b))"
)
_DENIED = re.compile(r"[ .:,(-]*(?:wrong|incorrect)\b(?! [a-z])", re.IGNORECASE)
_JOINED = re.compile(r"(?:[\W_]|\band\b)*")
_HEDGED = re.compile(rf"(?:[^\n]{{0,80}}|\s*)\b(?:{HEDGE_WORDS}|also),? +", re.IGNORECASE)
_CONTRASTED = re.compile(r"\b(?:not|than|but|unlike|while|whereas|because|since|as|options?|choices?) +$", re.I)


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
        self.letter = re.compile(
            rf"(?i:option |choice )?(?P<open>[(\[] ?)?(?<![\w'])(?P<letter>[{letters}])"
            r"(?![\w'^]|\(\w| ?(?:[=+<>]|\\(?:cdot|times|approx|propto)))"  # a word, or a formula's variable
            # "A" and "I" also begin sentences, so no word may follow them but one that joins a reason or a alternative.
            r"(?!(?<=[AI]) +(?!(?:or|and|because|since|as|is|which)\b)[a-z])(?P<close> ?[)\]]|[.:])?"
        )
        self.option_line = re.compile(rf"^ *\(?([{letters}])(?:[.)]|$)", re.MULTILINE)

    def __call__(self, without_reasoning: str, answer: Any, prompt: Any = None, finished: bool = True) -> bool | None:
        gold = self._gold(answer)
        return None if gold is None else self.chosen(without_reasoning, prompt, finished) == gold

    def readable(self, gold: Any) -> bool:
        return self._gold(gold) is not None

    def _gold(self, answer: Any) -> str | None:
        while isinstance(answer, list | tuple) and len(answer) == 1:
            answer = answer[0]
        if isinstance(answer, float) and answer.is_integer():  # pandas makes 2.0 of 2 in a column with a gap
            answer = int(answer)
        if not isinstance(answer, str | int) or isinstance(answer, bool):
            return None
        text = str(answer).strip()
        if self.first_index is not None and text.isdecimal():
            place = int(text) - self.first_index
            return self.letters[place] if 0 <= place < len(self.letters) else None
        found = re.fullmatch(rf"\(?([{self.letters}])(?:[.):](?:\s.*)?)?", text, re.IGNORECASE | re.DOTALL)
        return found[1].upper() if found else None

    def chosen(self, completion: str, prompt: Any = None, finished: bool = True) -> str | None:
        """The letter in the last box, else after the last answer phrase, else alone on the last line, else first.

        A box that holds a value or a formula belongs to the working, and is passed over. A text that was cut off
        has a choice only in the first two places.
        """
        text = conclusion(completion, prompt)
        if lettered := [box for box in boxes(text) if self._holds_letter(_bare(box.text[:MAX_ANSWER_LENGTH]))]:
            alternative = re.match(r"[ ,(]*or .{1,12}", _bare(text[lettered[-1].end :][:50]))
            return self._sole(_bare(f"{boxed_answer(text, lettered) or ''} {alternative[0] if alternative else ''}"))
        bare = _bare(text)
        if (rest := self._after_marker(bare)) is not None:
            # A lone letter at the cut may be the start of a word, or the first of two.
            has_ended = finished or re.match(r"\(?[A-Z](?:\)|[.:] )", rest) or self._after_marker(_bare(settled(text)))
            return self._sole(rest) if has_ended else None
        return self._unmarked(bare) if finished else None

    def _after_marker(self, text: str) -> str | None:
        for marker in (found for kind in _MARKERS for found in list(kind.finditer(text))[:-20:-1]):
            if _REJECTED.search(text, max(marker.start() - 40, 0), marker.start()):
                continue
            if self._opening(rest := _with_capital_labels(text[marker.end() :].strip())):
                return rest
        return None

    def _unmarked(self, text: str) -> str | None:
        if len(set(self.option_line.findall(text))) > 1:  # it lists the options
            return None
        last = text.rpartition("\n")[2].strip()
        return self._sole(last if _is_one_letter(last) else text)

    def _holds_letter(self, box: str) -> bool:
        return bool(self._opening(box)) and not _FORMULA.match(box)

    def _opening(self, text: str) -> re.Match[str] | None:
        """The choice that the text opens with."""
        choice = self.letter.match(text.upper() if _is_one_letter(text) else text)
        if not choice or (choice["close"] != "." and _DISCUSSED.match(text, choice.end())):
            return None
        return None if _DENIED.match(text, choice.end()) else choice

    def _sole(self, text: str) -> str | None:
        """The choice that the text opens with, unless another is offered beside it."""
        text = text[:MAX_ANSWER_LENGTH]
        if not (choice := self._opening(text)):
            return None
        others = [found for found in self.letter.finditer(text, choice.end()) if found["letter"] != choice["letter"]]
        if any(_is_offered(text, choice, other) for other in others):
            return None
        # The options written out: "A) 3 B) 5". A single full stop proves less, as in "B. Vitamin C. It heals".
        labels = {other["letter"] for other in others if _is_next_option(text, choice, other)}
        enough = 2 if choice["close"] == "." and choice["letter"] != self.letters[0] else 1
        return choice["letter"] if len(labels) < enough else None


def _bare(text: str) -> str:
    return _MARKUP.sub("", plain(text)).strip()


def _with_capital_labels(text: str) -> str:
    """Small letters in brackets are labels only where the answer opens with one, as "(i)" may be an option's text."""
    return _SMALL_LABEL.sub(lambda label: label[0].upper(), text) if _SMALL_LABEL.match(text) else text


def _is_one_letter(text: str) -> bool:
    return len(text.strip(" \n.()")) == 1


def _is_offered(text: str, choice: re.Match[str], other: re.Match[str]) -> bool:
    """Whether `other` is a second candidate: "B | C" and "B or C", but not "B. C is too large"."""
    gap, after = text[choice.end() : other.start()], text[other.end() :].partition("\n")[0]
    opens_sentence = re.fullmatch(r"[.\n]\s*", (choice["close"] or "").strip(" )]") + gap)
    if opens_sentence and _DISCUSSED.match(_MORE_LETTERS.sub("", after, count=1)):  # "C. A, B and D are wrong"
        return False
    if _DISCUSSED.match(after) or _DENIED.match(after) or re.match(r",? (?:and |or )?I[IV]\b", after):
        return False
    if _HEDGED.fullmatch(gap):
        return not _RULED_OUT.search(gap)
    if not _JOINED.fullmatch(gap):
        return False
    if "\n" in gap:
        return not re.search(r"\w", after)
    # After a full stop, a letter that a word follows begins a sentence or a name: "B. E. coli".
    return choice["close"] != "." or not re.match(r" (?!or\b|and\b)[a-z]", after)


def _is_next_option(text: str, choice: re.Match[str], other: re.Match[str]) -> bool:
    """Whether both are labels of one style, each before the text of its option."""
    gap, after = text[choice.end() : other.start()], text[other.end() :].partition("\n")[0]
    if not choice["close"] or (choice["open"], choice["close"]) != (other["open"], other["close"]) or "\n\n" in gap:
        return False
    judged = _DISCUSSED.match(after) or re.search(r"\b(?:wrong|incorrect|not)\b", after) or _CONTRASTED.search(gap)
    return bool(re.search(r"\w", gap.partition("\n")[0]) and after.strip(" .") and not judged)
