"""The images of one episode: its row's, and those that its tools or its environment add."""

import base64
from dataclasses import replace

from grpo.data.pictures import Picture
from grpo.data.problems import Problem
from grpo.data.prompts import PromptEncoder
from grpo.errors import InputError
from rewards.environments.records import Message
from rewards.image_marks import FILES

CANNOT_SEE = (
    "The environment has returned an image, and this run cannot show one. Choose a model that reads images "
    "(docs/data.md names them), or return a text."
)


def with_own_pictures(problem: Problem) -> Problem:
    """A copy, to which `take_images` may add."""
    return replace(problem, pictures=dict(problem.pictures))


def take_images(encoder: PromptEncoder, problem: Problem, messages: list[Message]) -> list[Message]:
    """Moves the messages' files into the problem, and marks them by their pixels, as a row's images are."""
    known, taken = problem.pictures, []
    assert isinstance(known, dict)
    for message in messages:
        content = message["content"]
        for mark, text in message.get(FILES, {}).items():
            if not encoder.images:
                raise InputError(CANNOT_SEE)
            try:
                picture = Picture.of(base64.b64decode(text))
            except ValueError as error:
                raise InputError(f"The environment has returned an image that cannot be used, as {error}.") from None
            own = repr(known.setdefault(picture.digest, picture))
            if own in message["content"]:  # `reset` has returned the row's image, which is not to be shown twice
                content = content.replace(own, "", 1)
            content = content.replace(mark, own)
        taken.append({key: value for key, value in message.items() if key != FILES} | {"content": content})
    return taken
