from dataclasses import replace

import pytest

from rewards.forms import form_of
from rewards.reasoning import described_markers, without_reasoning
from rewards.records import Progress
from tests.support.scoring import reward_input

pytestmark = pytest.mark.quick

PAIRS = [
    ("<think>", "</think>"),
    ("[THINK]", "[/THINK]"),
    ("<Thinking>", "</Thinking>"),
    ("<reasoning>", "</reasoning>"),
    ("<scratchpad>", "</scratchpad>"),
    ("<seed:think>", "</seed:think>"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|START_THINKING|>", "<|END_THINKING|>"),
    ("<start_working_out>", "<end_working_out>"),
    ("<|channel>thought\n", "<channel|>"),
    ("<|channel|>analysis<|message|>", "<|end|>"),
    ("((hm", "mh))"),
]
OWN = described_markers({"fields": {"thinking": {"open": "((hm", "close_pattern": r"mh\)\)\s*"}, "content": {}}})


@pytest.mark.parametrize(("opening", "closing"), PAIRS)
@pytest.mark.parametrize(
    ("completion", "rendered_prompt", "expected"),
    [
        ("b", "", "b"),
        ("{0}a{1}b", "", "b"),
        ("{0}a{1}", "", ""),
        ("{0}a{1}c{0}a{1}b", "", "b"),
        ("b{0}a{1}", "", "b"),
        ("{0}a", "", ""),
        ("b{0}a", "", ""),
        ("{0}a{1}b{0}c", "", ""),
        ("a", "assistant\n{0}\n", ""),
        ("a{1}b", "assistant\n{0}\n", "b"),
        ("a{0}a{1}", "assistant\n{0}\n", ""),
        ("b", "assistant\n{0}\n\n{1}\n\n", "b"),
        ("b", "user\nReason after a {0} tag.\nassistant\n", "b"),
    ],
)
def test_the_answer_is_what_lies_outside_the_reasoning(opening, closing, completion, rendered_prompt, expected):
    text, before = (each.format(opening, closing) for each in (completion, rendered_prompt))
    assert without_reasoning(text, before, OWN) == expected


@pytest.mark.parametrize(
    ("completion", "expected"),
    [
        ("a</think>b", "b"),
        ("<think>a</think>c</think>b", "b"),
        ("<think>a<reasoning>c</reasoning>b", ""),
        ("<|channel|>analysis<|message|>a<|end|><|start|>assistant<|channel|>final<|message|>b<|return|>", "b"),
        ("b<|end|>", "b<|end|>"),
        ("x[thought] < y[analysis]", "x[thought] < y[analysis]"),
        ("((hm a", "((hm a"),
    ],
)
def test_only_a_markers_own_counterpart_closes_it(completion, expected):
    assert without_reasoning(completion) == expected


def test_a_description_of_the_usual_tags_changes_nothing():
    for opening in ({"open": "<think>"}, {"open_pattern": r"\s*(?:<think>)?(?=[\s\S]*?</think>)"}):
        markers = described_markers({"fields": {"reasoning_content": opening | {"close_pattern": r"</think>\s*"}}})
        for text in ("<think>a</think>b", " <think>a</think>b", "a</think>b", "b"):
            assert without_reasoning(text, "", markers) == "b"
        assert without_reasoning("<think>a", "", markers) == ""


def test_a_reward_can_ask_for_the_text_without_the_reasoning():
    form = form_of(lambda without_reasoning: without_reasoning, "auto")
    sample = replace(reward_input("a mh)) b"), rendered_prompt="((hm", reasoning_markers=OWN)
    assert form.call([sample], Progress()) == "b"


def test_a_reward_can_ask_for_the_rendered_prompt_and_a_column_of_that_name_comes_first():
    form = form_of(lambda rendered_prompt: rendered_prompt, "auto")
    sample = replace(reward_input("x"), rendered_prompt="read")
    assert form.call([sample], Progress()) == "read"
    assert form.call([replace(sample, columns={"Rendered prompt": "cell"})], Progress()) == "cell"
