"""Between a context's pieces of text and their token ids."""

import bisect
import re
from collections.abc import Collection
from typing import Any

from grpo.data.call_style import ANSWER

CUT_MARK = " [cut]"
LONGEST_TOKEN = 64  # in characters. No more of an observation is encoded than its limit could hold.
# Unicode keeps these code points for a program's own use, so no real text has them.
_BREAK, THINKING = "\ufdd0", "\ufdd1"
NOT_TEXT = re.compile(f"[{_BREAK}{THINKING}{ANSWER}\ud800-\udfff]")


class Codec:
    """Encodes the pieces of a context. It can keep a control token's name, such as `<|im_end|>`, as plain text."""

    def __init__(self, tokenizer: Any, only_special: bool = False) -> None:
        """With `only_special`, tags such as Qwen's <think> stay tokens, and only those that lay out a chat do not."""
        self._tokenizer = tokenizer
        tokens = (token for token in tokenizer.added_tokens_decoder.values() if token.special or not only_special)
        names = [token.content for token in tokens if token.content.strip()[1:]]
        self._control = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._anchor = tokenizer.eos_token if tokenizer.eos_token in names else ""

    def escape(self, text: str, only: Collection[str] | None = None) -> str:
        """Puts a break into each control token. `split_special_tokens` would miss those like Qwen's <tool_call>."""

        def broken(name: re.Match[str]) -> str:
            return name[0][0] + _BREAK + name[0][1:] if only is None or name[0] in only else name[0]

        return self._control.sub(broken, NOT_TEXT.sub("\ufffd", text))

    def encode(self, text: str, opens_context: bool = False) -> list[int]:
        ids: list[int] = []
        for index, part in enumerate(text.split(_BREAK)):
            # SentencePiece puts a space in front of a text, but not after a special token.
            anchor = "" if opens_context and index == 0 else self._anchor
            ids += self._tokenizer.encode(anchor + part, add_special_tokens=False, verbose=False)[bool(anchor) :]
        return ids

    def decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)

    def cut(self, text: str, max_tokens: int) -> str:
        """The text, or its start and a mark if it has more tokens than that."""
        start = text[: max_tokens * LONGEST_TOKEN]
        ids = self.encode(self.escape(start))
        if len(ids) <= max_tokens and start == text:
            return text
        return self.decode(ids[: max(max_tokens - len(self.encode(CUT_MARK)), 0)]).rstrip("\ufffd") + CUT_MARK

    def ids_from(self, ids: list[int], offset: int) -> list[int]:
        """The ids whose text starts at that character. Only a token that lies across it is replaced, by its rest."""
        index = bisect.bisect_right(range(len(ids) + 1), offset, key=lambda end: len(self.decode(ids[:end]))) - 1
        start, text = len(self.decode(ids[:index])), self.decode(ids[: index + 1])
        return self.encode(text[offset:]) + ids[index + 1 :] if text[start:offset].strip() else ids[index:]

    def ids_until(self, ids: list[int], offset: int) -> list[int]:
        """The ids whose text ends before that character, with the start of a token that lies across it."""
        index = bisect.bisect_right(range(len(ids) + 1), offset, key=lambda end: len(self.decode(ids[:end]))) - 1
        return ids[:index] + self.encode(self.decode(ids)[len(self.decode(ids[:index])) : offset])
