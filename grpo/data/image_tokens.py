"""From the marks in a chat's messages to the tokens that stand for images, as the model's processor writes them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image

from grpo.data.columns import Messages
from grpo.data.pictures import Picture, Pictures, pictures_in
from grpo.errors import InputError
from rewards.image_marks import MARK
from rollout_workers.image_files import as_png
from rollout_workers.types import Image, Ints, Request
from rollout_workers.vision import Processor


class ImageTokens:
    def __init__(self, processor: Processor) -> None:
        self.processor, self.spec = processor, processor.spec
        self._written: dict[Any, tuple[str, int]] = {}

    def with_parts(self, messages: Messages, known: Pictures) -> Messages:
        """The messages as a chat template for images takes them."""

        def split(content: str) -> list[dict[str, str]]:
            parts, start = [], 0
            for found in (found for found in MARK.finditer(content) if found[1] in known):
                parts += [{"type": "text", "text": content[start : found.start()]}, {"type": "image"}]
                start = found.end()
            return [part for part in [*parts, {"type": "text", "text": content[start:]}] if part.get("text") != ""]

        return [m | {"content": split(m["content"])} if shown_in([m], known) else m for m in messages]

    def expand(self, rendered: str, pictures: Sequence[Picture], origin: str) -> str:
        """The chat template has written one token for each image."""
        first, *pieces = rendered.split(token := self.processor.loaded.image_token)
        if len(pieces) != len(pictures):
            raise InputError(
                f"{origin} has {len(pictures)} images, and {len(pieces)} of the model's tokens {token} once the chat "
                "template is applied. Take that token out of its text, or give a template that writes it for each "
                "image as data.chat_template."
            )
        return first + "".join(
            self._of(each.size, origin)[0] + rest for each, rest in zip(pictures, pieces, strict=True)
        )

    def place(self, token_ids: Sequence[int] | Ints, pictures: Sequence[Picture], origin: str) -> tuple[Image, ...]:
        """Each image takes its number of the placeholders, in order."""
        positions = np.flatnonzero(np.asarray(token_ids) == self.spec.placeholder).tolist()
        counts, images = [self._of(picture.size, origin)[1] for picture in pictures], []
        if sum(counts) != len(positions):
            name = self.processor.loaded.tokenizer.convert_ids_to_tokens(self.spec.placeholder)
            raise InputError(
                f"{origin} has {name} in its text, which the model takes for an image. Remove it or, "
                "in a run without images, set data.image_field to false."
            )
        for picture, count in zip(pictures, counts, strict=True):
            own, positions = positions[:count], positions[count:]
            images.append(Image(picture.digest, picture.file, picture.size, own[0], own[-1] + 1, origin))
        return tuple(images)

    def count(self, size: tuple[int, int]) -> int:
        """The tokens that an image of that size adds to a prompt."""
        return len(self._ids(self._of(size, "an image")[0]))

    def probe(self) -> Request:
        """An image of noise, for the check of a weight sync."""
        noise = np.random.default_rng(0).integers(0, 256, (56, 84, 3), np.uint8)
        picture = Picture.of(as_png(PIL.Image.fromarray(noise)))
        ids = self._ids(self._of(picture.size, "the probe")[0])
        return Request(tuple(ids), 0, self.place(ids, [picture], "the probe"))

    def _ids(self, text: str) -> list[int]:
        return self.processor.loaded.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def _of(self, size: tuple[int, int], origin: str) -> tuple[str, int]:
        """The text for an image, and its placeholders. The processor is called once for all sizes that tile alike."""
        try:
            if (key := self.processor.tiling(size)) not in self._written:
                text = self.processor.written(size)
                self._written[key] = text, self._ids(text).count(self.spec.placeholder)
        except (ValueError, TypeError, KeyError, RuntimeError) as error:
            raise InputError(
                f"{origin}: the model's processor refuses an image of {size[0]} × {size[1]} pixels ({error}). Resize "
                "it, or check model.processor_kwargs."
            ) from error
        return self._written[key]


def shown_in(messages: Messages, known: Pictures) -> list[Picture]:
    """What the model has written itself shows no image."""
    return pictures_in((m.get("content") or "" for m in messages if m["role"] != "assistant"), known)
