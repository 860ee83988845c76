"""A reward of any form can ask for the images, and a tool of any form can return one."""

import base64
from types import SimpleNamespace

import pytest
from PIL import Image

from grpo.data.pictures import Picture
from rewards.environments.stand_ins import ToolResponse
from rewards.environments.tools import Tool, VerlFunction
from rewards.image_marks import FILES, MARK, files_of
from rollout_workers.image_files import as_png, decode
from tests.support.scoring import reward_input, totals

pytestmark = pytest.mark.quick
GREY = Image.new("L", (3, 2), 9)
URL = f"data:image/png;base64,{base64.b64encode(as_png(GREY)).decode()}"


def own(completion, images):
    return images[0].getpixel((0, 0))[0]


def by_column(completion, photo):
    return photo.getpixel((0, 0))[0]


def as_in_trl(completions, images, **kwargs):
    return [each[0].getpixel((0, 0))[0] for each in images]


def as_in_verl(data_source, solution_str, ground_truth, extra_info, images):
    return images[0].getpixel((0, 0))[0]


@pytest.mark.parametrize("function", [own, by_column, as_in_trl, as_in_verl])
def test_a_reward_gets_pillow_images(function):
    picture = Picture.of(as_png(GREY))
    assert totals({"function": function}, [reward_input(images=[picture], columns={"photo": picture})]) == [9]


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (GREY, "*"),
        (["before", GREY], "before*"),
        ([{"type": "image", "image": GREY}, {"type": "text", "text": "after"}], "*after"),
        ([{"type": "image_url", "image_url": {"url": URL}}], "*"),
        (ToolResponse(image=[GREY], text="after"), "*after"),
    ],
)
def test_a_tool_returns_an_image(result, text):
    def look():
        return result

    tool = VerlFunction(look, None) if isinstance(result, ToolResponse) else Tool(look)
    content = tool.answer({}, SimpleNamespace()).messages[0]["content"]
    (file,) = files_of(content)[FILES].values()
    assert (MARK.sub("*", content), decode(base64.b64decode(file)).getpixel((2, 1))) == (text, (9, 9, 9))
