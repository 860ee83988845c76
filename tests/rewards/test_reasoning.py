from dataclasses import replace

import pytest

from rewards.builtin.final_answer import answer_part
from rewards.forms import form_of
from rewards.records import Progress
from tests.support.scoring import reward_input

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("completion", "rendered_prompt", "expected"),
    [
        ("b", "", "b"),
        ("<think>a</think>b", "", "b"),
        ("a</think>b", "", "b"),
        ("<think>a</think>", "", ""),
        ("<think>a</think>c</think>b", "", "b"),
        ("b<think>a</think>", "", "b"),
        ("<think>a", "", None),
        ("<think>a</think>b<think>c", "", None),
        ("a", "assistant\n<think>\n", None),
        ("a</think>b", "assistant\n<think>\n", "b"),
        ("a<think>a</think>", "assistant\n<think>\n", ""),
        ("b", "assistant\n<think>\n\n</think>\n\n", "b"),
        ("b", "user\nReason after a <think> tag.\nassistant\n", "b"),
    ],
)
def test_the_answer_is_what_lies_outside_the_reasoning(completion, rendered_prompt, expected):
    assert answer_part(completion, rendered_prompt) == expected


def test_a_reward_can_ask_for_the_rendered_prompt_and_a_column_of_that_name_comes_first():
    form = form_of(lambda rendered_prompt: rendered_prompt, "auto")
    sample = replace(reward_input("x"), rendered_prompt="read")
    assert form.call([sample], Progress()) == "read"
    assert form.call([replace(sample, columns={"Rendered prompt": "cell"})], Progress()) == "cell"
