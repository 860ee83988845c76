"""What is evaluated on is not trained on, and is not chosen by how hard it is."""

import pytest

from grpo import InputError
from grpo.config.loading import load_config
from grpo.preflight.plan import make_plan
from grpo.runs.secrets import start_user_code
from tests.support.runs import plan_for, write_jsonl

pytestmark = pytest.mark.quick
GAMES = """
class Named:
    def reset(self, secret=0): pass
    def step(self, action): return "", 0, True
class WholeRow(Named):
    def reset(self, level=0, **row): pass
"""


@pytest.fixture
def config(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "games.py").write_text(GAMES)

    def with_rows(train, held_out=None, **data):
        data["train"] = str(write_jsonl(tmp_path / "train.jsonl", train))
        data |= {"eval": str(write_jsonl(tmp_path / "eval.jsonl", held_out))} if held_out else {}
        rollout = {"max_new_tokens": 4, "engine": "transformers"}
        return {"model": {"name": str(tiny())}, "data": data, "rewards": ["repetition"], "rollout": rollout}

    return with_rows


def lines(sets):
    return [prompt.problem.number for one in sets for prompt in one.prompts]


def rows(column, values, **more):
    return [{"prompt": "guess", column: value, "id": f"{values}{n}", **more} for n, value in enumerate(values)]


def chat(system, answer):
    return {"prompt": [{"role": "system", "content": system}, {"role": "user", "content": "who?"}], "answer": answer}


@pytest.mark.parametrize(
    ("train", "held_out", "overrides", "left"),
    [
        (rows("prompt", ["a", "B  c", "d", "b c"]), rows("prompt", ["z", "b c"]), ["eval.max_prompts=1"], [1, 3]),
        ([{"prompt": "a", "answer": "so #### 7"}, {"prompt": "b"}], [{"prompt": "a", "answer": 7}], [], [2]),
        (rows("prompt", ["2 and 3", "2 and 4"]), rows("prompt", ["3 plus 2"]), ["data.hold_out_by=numbers"], [2]),
        (rows("text", ["a", "b"]), rows("text", ["b", "c"]), ["data.prompt_template={prompt} {text}"], [1]),
        (rows("secret", [1, 2, 3]), rows("secret", ["3", 4]), ["environment.factory=games.py:Named"], [1, 2]),
        (rows("secret", [1, 2]), rows("secret", [3]), ["environment.factory=games.py:WholeRow"], [1, 2]),
        (rows("prompt", ["a", "b", "b"]), rows("prompt", ["b"]), ["environment.factory=games.py:WholeRow"], [1]),
        (rows("secret", [1]), rows("secret", [3]), ["environment.factory=games.py:WholeRow"], [1]),
        ([chat("ann sings", "ann")], [chat("bo sings", "bo")], [], [1]),
        (rows("prompt", ["a", "b"]), rows("prompt", ["b"]), ["environment.tools=calculator"], [1]),
        ([{"prompt": "play"}] * 2, [{"prompt": "play"}], ["environment.factory=games.py:WholeRow"], [1, 2]),
        ([chat("ann sings", "ann"), chat("bo sings", "bo")], [chat("bo sings", "bo"), chat("cy", "cy")], [], [1]),
        ([chat("be brief", "ann"), chat("be kind", "ann"), {"prompt": "b"}], [chat("think", "ann")], [], [3]),
    ],
)
def test_the_same_task_is_taken_out_of_training_and_counted(config, train, held_out, overrides, left, notes):
    plan = plan_for(config(train, held_out), overrides)
    assert lines(plan.train) == left
    counted = [note.partition(" rows")[0] for note in notes if "out of training" in note]
    assert counted == [f"Took {len(train) - len(left)} of {len(train)}"] * (len(left) < len(train))


def test_with_nothing_left_training_is_refused_but_the_rows_can_be_rated(config, tmp_path):
    same = config(rows("prompt", ["a", "b"]), rows("prompt", ["b", "a"]))
    with pytest.raises(InputError, match="No training row is left"):
        plan_for(same)
    with start_user_code(settings := load_config(same)) as code:
        assert lines(make_plan(settings, code, training=False).held_out) == [1, 2]
    write_jsonl(tmp_path / "more.jsonl", rows("prompt", ["c"]))
    assert [one.source.title for one in plan_for(same, ["data.train.1.path=more.jsonl"]).train] == ["more"]


@pytest.mark.parametrize("key", ["data.keep.pass_rate", "data.train.0.keep.pass_rate"])
def test_a_filter_by_pass_rate_leaves_the_held_out_set_as_it_was(config, key):
    rated = [{"prompt": f"q{n}", "pass_rate": n % 3 / 2, "kind": "ab"[n % 2]} for n in range(60)]
    split = config(rated, eval_fraction=0.3, keep={"kind": "a"})
    before, after = plan_for(split), plan_for(split, {key: {"min": 0.1, "max": 0.9}})
    assert len(lines(before.held_out)) == 9
    assert lines(after.held_out) == lines(before.held_out)
    assert lines(after.train) == [line for line in lines(before.train) if rated[line - 1]["pass_rate"] == 0.5]
    apart = config(rated, [{"prompt": "x", "pass_rate": 0}, {"prompt": "y"}])
    assert lines(plan_for(apart, {key: 0.5}).held_out) == [1, 2]
