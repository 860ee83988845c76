"""The `multiple_choice` reward."""

import re
from typing import Any

from rewards.builtin.final_answer import boxed_answer

_MARKERS = [  # in order of weight
    re.compile(rf"{words}(?:\s+is\b\s*:?|\s*[:=]){more}", re.IGNORECASE)
    for words, more in ((r"\banswer", "|####|<answer>"), (r"\b(?:correct|right|best) (?:option|choice)", ""))
]
_DRESS = re.compile(r"\\(?:text|textbf|mathbf|mathrm)\b|</answer>|[*`${}]")


class MultipleChoice:
    def __init__(self, letters: str, first_index: int | None) -> None:
        self.letters, self.first_index = letters, first_index
        letter = rf"(?i:option |choice )?[(\[]?([{letters}])(?![\w'’])[)\]]?"
        # "A" and "I" also begin sentences, so no word may follow them but one that joins a reason or a rival.
        no_word = r"(?!(?<=[AI]) +(?!(?:or|and|because|since|as|is)\b)[a-z])"
        self.choice = re.compile(rf"\s*{letter}{no_word}(?! +is +(?:wrong|incorrect|not)\b)")
        hedge = r"[^\n]{0,80}?\b(?:or|maybe|possibly|perhaps) +"
        self.rival = re.compile(rf"(?:(?:[ ,;/&]|\band\b)+|{hedge}){letter}{no_word}(?! +is\b)")
        self.option_line = re.compile(rf"^\s*\(?([{letters}])(?:[.)]|$)", re.MULTILINE)

    def __call__(self, completion: str, answer: Any) -> bool | None:
        gold = self._gold(answer)
        return None if gold is None else self.chosen(completion) == gold

    def readable(self, gold: Any) -> bool:
        return self._gold(gold) is not None

    def _gold(self, answer: Any) -> str | None:
        if not isinstance(answer, str | int) or isinstance(answer, bool):
            return None
        text = str(answer).strip()
        if self.first_index is not None and text.isdecimal():
            place = int(text) - self.first_index
            return self.letters[place] if 0 <= place < len(self.letters) else None
        found = re.fullmatch(rf"\(?([{self.letters}])(?:[.):](?:\s.*)?)?", text, re.IGNORECASE | re.DOTALL)
        return found[1].upper() if found else None

    def chosen(self, completion: str) -> str | None:
        """The letter in the last box, else after the last answer phrase, else alone on the last line, else first."""
        if (boxed := boxed_answer(completion)) is not None:
            return self._leading(_DRESS.sub("", boxed))
        text = _DRESS.sub("", completion.rpartition("</think>")[2]).strip()
        for marker in (found for kind in _MARKERS for found in list(kind.finditer(text))[:-20:-1]):
            rest = text[marker.end() :]
            if self.choice.match(rest) or len(rest.strip(" \n.()")) == 1:
                return self._leading(rest)
        if len(set(self.option_line.findall(text))) > 1:  # it lists the options
            return None
        last = text.rpartition("\n")[2]
        return self._leading(last if len(last.strip(" .()")) == 1 else text)

    def _leading(self, text: str) -> str | None:
        """The choice that opens the text, unless another is named beside it."""
        text = text.upper() if len(text.strip(" \n.()")) == 1 else text
        choice = self.choice.match(text)
        rival = self.rival.match(text, choice.end()) if choice else None
        return choice[1] if choice and not (rival and rival[1] != choice[1]) else None
