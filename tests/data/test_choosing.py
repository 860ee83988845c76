"""Which rows are used, in which order and with what around them, and rows that come from Python."""

import json
import re
from decimal import Decimal

import datasets
import numpy as np
import pytest

from grpo import InputError
from grpo.config.loading import load_config
from grpo.preflight.checks import fingerprints
from grpo.preflight.plan import make_plan
from grpo.runs.secrets import start_user_code
from tests.support.runs import SHARED_DATA, write_jsonl

pytestmark = pytest.mark.quick

ROWS = [{"prompt": f"q{n}", "answer": n, "level": n % 3, "kind": "ab"[n % 2]} for n in range(6)]
THINKING = (
    "{% for m in messages %}{{ m.content }}:{% endfor %}"
    "{% if enable_thinking is false %}plain{% else %}think{% endif %}{{ suffix }}"
)


@pytest.fixture(scope="module")
def planned(tiny):
    config = {"model": {"name": str(tiny())}, "rewards": [{"name": "length", "limit": 9}]}
    config["rollout"] = {"max_new_tokens": 4}
    with start_user_code(load_config(config, data=ROWS)) as code:

        def plan(data=ROWS, overrides=None, eval_data=None):
            settings = load_config(config, overrides or {}, data=data, eval_data=eval_data)
            return make_plan(settings, code, training=True)

        yield plan


def prompts(plan):
    return [plan.model.tokenizer.decode(list(p.token_ids)) for one in plan.train for p in one.prompts]


def answers(sets):
    return [prompt.problem.answer for one in sets for prompt in one.prompts]


@pytest.mark.parametrize(
    ("keep", "expected"),
    [
        ({"kind": "a"}, [0, 2, 4]),
        ({"Level": [0, 2]}, [0, 2, 3, 5]),
        ({"answer": {"min": 1, "max": 3.5}}, [1, 2, 3]),
        ({"prompt": {"matches": "[45]$"}}, [4, 5]),
        ({"kind": "b", "level": {"max": 1}}, [1, 3]),
    ],
)
def test_only_rows_that_meet_every_condition_are_kept_whatever_the_format(planned, tmp_path, keep, expected):
    assert answers(planned(overrides={"data.keep": keep}).train) == expected
    assert planned(overrides={"data.keep": keep}).summary().endswith(f"left out {6 - len(expected)} rows")
    table = tmp_path / "rows.csv"
    table.write_text("prompt,answer,level,kind\n" + "".join(",".join(map(str, r.values())) + "\n" for r in ROWS))
    assert answers(planned(None, {"data.train": table, "data.keep": keep}).train) == list(map(str, expected))


@pytest.mark.parametrize(
    ("keep", "message"),
    [
        ({"levl": 1}, "no column 'levl'. It has: prompt, answer, level, kind"),
        ({"level": 7}, "no row of .* meets"),
        ({"kind": {"min": 1}}, "row 1, kind is 'a', which is not a number"),
    ],
)
def test_a_condition_that_cannot_work_is_refused(planned, keep, message):
    with pytest.raises(InputError, match=message):
        planned(overrides={"data.keep": keep})


def test_worked_examples_are_turns_in_a_chat_and_paragraphs_in_a_text(planned):
    shown = {"data.examples": [{"prompt": "1", "completion": "2"}, {"prompt": "3", "completion": "4"}]}
    shown["data.prompt_template"] = "({prompt})"
    assert prompts(planned(overrides=shown | {"data.system_prompt": "s"}))[0] == (
        "<s>system:s<end>user:(1)<end>assistant:2<end>user:(3)<end>assistant:4<end>user:(q0)<end>assistant:"
    )
    assert prompts(planned(overrides=shown | {"data.chat": False}))[0] == "<s>(1)2\n\n(3)4\n\n(q0)"


def test_template_variables_come_from_the_config_then_the_source_then_the_row(planned, tmp_path):
    (tmp_path / "own.jinja").write_text(THINKING)
    cells = [None, {"enable_thinking": True, "suffix": None}, "{'suffix': '!', 'other': None}"]
    rows = [{"prompt": "q", "chat_template_kwargs": cell} for cell in cells]
    overrides = {
        "data.chat_template": tmp_path / "own.jinja",
        "data.chat_template_kwargs": {"enable_thinking": False, "suffix": "1"},
        "data.train.0.chat_template_kwargs": {"suffix": "2"},
    }
    plan = planned(rows, overrides)
    assert prompts(plan) == ["q:plain2", "q:think2", "q:plain!"]
    plan.model.save_beside_weights(tmp_path / "saved")
    assert (tmp_path / "saved" / "chat_template.jinja").read_text() == THINKING


def test_a_variable_that_the_template_never_reads_gets_one_note(planned, notes):
    overrides = {"data.chat_template": THINKING, "data.chat_template_kwargs": {"enable_thinkin": False}}
    planned(overrides=overrides | {"data.eval_fraction": 0.5, "rollout.engine": "transformers"})
    assert notes == ["enable_thinkin in chat_template_kwargs has no effect, as the chat template has no such variable."]


@pytest.mark.parametrize(
    ("rows", "overrides", "message"),
    [
        (ROWS, {"data.chat_template": "absent.jinja"}, "data.chat_template: .*absent.jinja"),
        (ROWS, {"data.chat_template": "{% for %}"}, "data.chat_template fails"),
        (ROWS, {"data.chat_template": "{{ prompt }}"}, "leaves the user's message out"),
        ([{"prompt": "q", "chat_template_kwargs": 5}], {}, "row 1: chat_template_kwargs is 5"),
        ([{"prompt": "q", "chat_template_kwargs": {"tokenize": True}}], {}, "row 1.*tokenize is the trainer's"),
        (ROWS, {"train.passes": 1, "train.warmup_steps": 2}, "more than the 1 steps that train.passes"),
        (ROWS, {"train.passes": 1, "train.steps": 2}, "both give the run's length"),
        (ROWS, {"model.revision": "v2"}, "model.revision is for a hub model"),
        (datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)), {}, r"one of its splits \(train\)"),
        (iter(ROWS), {}, "make a list"),
        (datasets.Dataset.from_list(ROWS).to_iterable_dataset(), {}, "make a list"),
        ("train.jsonl", {}, "goes into the config"),
        (["q"], {}, "data, row 1 is 'q'"),
        ([], {}, "data has no rows"),
        (ROWS, {"data.train": "other.jsonl"}, "both as rows and as an override"),
        (None, {"data.train": "<python rows>"}, "Pass them again as data="),
    ],
)
def test_bad_values_are_refused_by_name(planned, rows, overrides, message):
    with pytest.raises(InputError, match=message):
        planned(rows, overrides)


def test_by_numbers_a_reworded_problem_is_never_on_both_sides(planned):
    rows = [
        {"prompt": text.format(n, n + 50), "answer": n} for n in range(20) for text in ("{} and {}", "{1}.0, {0} ?")
    ]
    by_text, by_numbers = (
        planned(rows, {"data.eval_fraction": 0.5, "data.hold_out_by": by}) for by in ("text", "numbers")
    )
    assert set(answers(by_text.train)) & set(answers(by_text.held_out))
    assert not set(answers(by_numbers.train)) & set(answers(by_numbers.held_out))
    assert len(answers(by_numbers.held_out)) == 20


@pytest.mark.parametrize(("passes", "each", "steps"), [(1, 2, 3), (1, 4, 2), (2.5, 3, 5), (0.01, 8, 1)])
def test_passes_come_to_enough_steps(planned, passes, each, steps):
    assert planned(overrides={"train": {"passes": passes, "prompts_per_step": each}}).config.train.steps == steps


def test_an_override_of_one_length_takes_the_place_of_the_other():
    config = load_config("quickstart", ["train.passes=2"])
    assert config.train.steps_for(80) == 20
    assert load_config(config.model_dump()).train.steps_for(120) == 30
    assert load_config(config.model_dump(), ["train.steps=7"]).train.steps_for(120) == 7


def test_a_dataset_a_list_and_a_file_are_the_same_data(planned, tmp_path):
    dataset = datasets.Dataset.from_list(ROWS[::-1]).sort("answer")
    with_numpy = [row | {"answer": np.int64(row["answer"])} for row in ROWS]
    plans = [planned(rows) for rows in (ROWS, dataset, dataset.with_format("torch"), with_numpy)]
    plans.append(planned(None, {"data.train": write_jsonl(tmp_path / "rows.jsonl", ROWS)}))
    assert len({fingerprints(plan)["data.train"] for plan in plans}) == 1
    named = planned([*ROWS, {"prompt": "other"}], eval_data={"near": ROWS[:1], "far": dataset})
    assert [(one.source.title, len(one.prompts)) for one in named.held_out] == [("near", 1), ("far", 6)]


class Gold:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize("kind", [int, Decimal, Gold, lambda n: {n, "x"}, lambda n: np.array([n])])
def test_the_fingerprint_follows_a_cell_of_any_type(planned, kind):
    same, again, other = (fingerprints(planned([{"prompt": "q", "gold": kind(n)}]))["data.train"] for n in (1, 1, 2))
    assert same == again != other


@pytest.mark.skipif(not (SHARED_DATA / "mawps").exists(), reason="MAWPS is not here")
def test_the_word_problems_recipe_holds_out_other_problems_than_it_trains_on(tiny):
    overrides = {"model.name": tiny(max_position_embeddings=1024), "data.train": SHARED_DATA / "mawps" / "all.jsonl"}
    config = load_config("word-problems", overrides)
    with start_user_code(config) as code:
        plan = make_plan(config, code, training=True)

    def numbers(sets):
        digits = (re.findall(r"\d+(?:\.\d+)?", p.problem.content) for p in sets[0].prompts)
        return [json.dumps(sorted(map(float, found))) for found in digits]

    assert not set(numbers(plan.train)) & set(numbers(plan.held_out))
    assert all(len(pair) == 2 and pair[1] <= 100 for pair in map(json.loads, numbers(plan.train)))
    assert (len(numbers(plan.train)), len(numbers(plan.held_out))) == (486, 209)
