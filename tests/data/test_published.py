"""Data sets whose question is not all in one column: options, templates, pictures, and one prompt for every task."""

import pytest

from grpo import InputError
from grpo.config.data import DataSettings
from grpo.data.loading import prepare, read_prompt_sets
from grpo.data.prompts import PromptEncoder
from rewards.user_code import UserCode
from tests.support.chats import CHATML, byte_tokenizer
from tests.support.runs import write_jsonl
from tests.support.scoring import make_scorer

pytestmark = pytest.mark.quick
LETTERED = "Which?\nA. oak\nB. ash\nC. elm"
TREES = ["oak", "ash", "elm"]


def near(completion, target):
    return str(target) in completion


@pytest.fixture(scope="module")
def scorer():
    with make_scorer(["math", "multiple_choice", "exact_match", {"function": near, "label": "near"}]) as scorer:
        yield scorer


@pytest.fixture
def load(scorer, tmp_path):
    def load(rows, reward="math", **settings):
        """What the model reads of each row that is kept, with the gold."""
        if isinstance(rows, str):
            (path := tmp_path / "a.csv").write_text(rows)
        else:
            path = write_jsonl(tmp_path / "a.jsonl", rows)
        data = DataSettings(train={"path": str(path), "rewards": [reward]}, chat=False, **settings)
        (loaded,), _ = read_prompt_sets(data, UserCode(scorer, []), training=True)
        prepare(loaded, PromptEncoder(data, tokenizer := byte_tokenizer(CHATML)), scorer, None)
        return [(tokenizer.decode(list(prompt.token_ids)), prompt.problem.answer) for prompt in loaded.prompts]

    return load


@pytest.mark.parametrize("reward", ["multiple_choice", "exact_match"])
@pytest.mark.parametrize(
    "cells",
    [
        {"choices": TREES},
        {"Options": ["(A) oak", "(B) ash", "(C) elm"]},
        {"options": {"A": "oak", "B": "ash", "C": "elm", "D": None}},
        {"choices": {"text": TREES, "label": ["A", "B", "C"]}},
        {"choices": [{"label": letter, "text": tree} for letter, tree in zip("ABC", TREES, strict=True)]},
        {"choices": str(TREES)},
        {"extra_info": {"options": [{"key": key, "value": tree} for key, tree in zip("ABC", TREES, strict=True)]}},
        {"question": LETTERED, "choices": ["(A) oak", "(B) ash", "(C) elm"]},
        dict(zip("abc", TREES, strict=True)),
        {f"option_{n}": tree for n, tree in enumerate(TREES, start=1)},
        {"question": LETTERED, "choices": TREES},
    ],
)
def test_options_are_shown_once_with_their_letters(load, cells, reward):
    assert load([{"question": "Which?", "answer": "B"} | cells], reward) == [(LETTERED, "B")]


def test_a_template_places_the_options(load):
    rows = "question,A,B,C,answer\nWhich?,oak,ash,elm,B"
    for template in ("{prompt}\n{choices}!", "{prompt}!", "{prompt}\nA. {A}\nB. {B}\nC. {C}!"):
        assert load(rows, "multiple_choice", prompt_template=template) == [(f"{LETTERED}!", "B")]


def test_options_that_the_data_numbers_get_letters_and_so_does_the_gold(load):
    row = {"question": "Which?", "choices": {"text": TREES, "label": ["1", "2", "3"]}, "answerKey": "2"}
    assert load([row], "multiple_choice") == [(LETTERED, "B")]


def test_other_columns_are_no_options_and_unreadable_ones_are_refused(load):
    assert load([{"prompt": "Add.", "a": 1, "b": 2, "answer": 2}]) == [("Add.", 2)]
    with pytest.raises(InputError, match="line 1: the options in `choices` cannot be read"):
        load([{"prompt": "Which?", "choices": "['oak' 'ash']", "answer": "A"}], "multiple_choice")


def test_a_questions_own_labels_do_not_stand_for_its_options(load, notes):
    row = {"question": "(A) red or (B) blue?", "choices": ["blue", "red"], "answer": "A"}
    assert load([row], "multiple_choice") == [("(A) red or (B) blue?\nA. blue\nB. red", "A")]
    load([{"question": "Which?", "picks": TREES, "answer": "A"}], "multiple_choice")
    assert "the model is not shown any" in notes[0]


def test_a_template_makes_the_prompt_from_any_columns(load):
    rows, template = [{"nums": [n, 2], "target": n + 2} for n in (3, 4)], "Make {target} of {nums}."
    wanted = [("Make 5 of [3, 2].", None), ("Make 6 of [4, 2].", None)]
    assert load(rows, "near", prompt_template=template) == wanted
    with pytest.raises(InputError, match="the question would be left out"):
        load([row | {"prompt": "Hi"} for row in rows], "near", prompt_template=template)
    with pytest.raises(InputError, match="would show the model the answer"):
        load(rows, prompt_template=template)


def test_different_tasks_with_one_prompt_are_refused(load):
    rows = [{"prompt": "Solve it.", "id": n, "query": f"Double {n}.", "answer": 2 * n} for n in range(4)]
    with pytest.raises(InputError, match=r"identical prompts. They differ in `query`, .*data\.prompt_field"):
        load(rows)
    assert len(load(rows, prompt_template="{prompt} {query}")) == len(load(rows, prompt_field="query")) == 4


@pytest.mark.parametrize("column", ["input", "source"])
def test_so_are_a_few_instructions_or_a_large_minority(load, column):
    rows = [{"prompt": f"Do {n % 3}.", column: f"第{n}题", "answer": n} for n in range(9)]
    others = [{"prompt": f"Q{n}", "answer": n} for n in range(30)]
    for source in (rows, [*others, *({"prompt": "Do.", column: f"no. {n}", "answer": n} for n in range(12))]):
        with pytest.raises(InputError, match=f"They differ in `{column}`"):
            load(source)


def test_copies_of_a_task_and_a_few_clashes_are_not(load):
    solved = [
        {"problem": f"Q{n % 2}", "by": f"model {n}", "solution": f"Way {n}: \\boxed{{{n % 2}}}"} for n in range(8)
    ]
    clashing = [{"prompt": f"Q{min(n, 6)}", "note": f"no. {n}", "answer": n} for n in range(8)]
    assert len(load(solved)) == len(load(clashing)) == 8


@pytest.mark.parametrize(
    "cells",
    [
        {"photo": "cats.JPG"},
        {"scans": [{"bytes": None, "path": "0001"}]},
        {"image_url": "https://example.org/1"},
        {"imageUrl": "https://example.org/1"},
        {"prompt": "How many? ![](https://example.org/1.png)"},
        {"scan": "data:image/png;base64,AAAA"},
        {"prompt": "<image>How many?"},
        {"prompt": "How many are in <image 1>?"},
    ],
)
def test_a_row_with_an_image_that_is_not_shown_is_not_trained_on(load, cells, notes):
    text = {"prompt": "What does <image> do in SVG?", "image": "python:3.11", "images": [], "answer": 1}
    assert load([{"prompt": "How many?", "answer": 2} | cells, text]) == [(text["prompt"], 1)]
    assert "Dropped 1 of 2 rows, for an image" in notes[0]


def test_decimal_commas_are_judged_by_the_whole_column(load):
    rows = 'prompt,answer\na,"1,250"\nb,"{}"'
    with pytest.raises(InputError, match=r"line 3: the answer '12,5' may have a decimal comma"):
        load(rows.format("12,5"))
    assert [gold for _, gold in load(rows.format("12,5"), decimal_comma=True)] == ["1.250", "12.5"]
    assert [gold for _, gold in load(rows.format("12,500"))] == ["1,250", "12,500"]
    assert len(load(rows.format("2,5") + '\nc,"1,2,3"')) == 3
    with pytest.raises(InputError, match="may have a decimal comma"):
        load(rows.format("0,75") + '\nc,"1,2,3"')


@pytest.mark.parametrize("key", ["prompt_field", "answer_field"])
def test_the_built_in_sums_have_only_their_own_columns(scorer, key):
    with pytest.raises(InputError, match="arithmetic has no column 'nope'"):
        read_prompt_sets(
            DataSettings(train={"path": "arithmetic", "rewards": ["math"]}, **{key: "nope"}), UserCode(scorer, []), True
        )
