"""From rows to the prompts that are trained on: columns, what is dropped, mixes and held-out sets."""

import re
from collections import Counter

import numpy
import pytest

from grpo import InputError
from grpo.config.data import DataSettings
from grpo.data.loading import keep_first, prepare, read_prompt_sets
from grpo.data.order import PromptOrder
from grpo.data.prompts import PromptEncoder
from tests.support.runs import write_jsonl
from tests.support.scoring import make_scorer, reward_input, totals
from tests.support.tiny import make_tokenizer

ASKED = [{"role": "user", "content": "q"}]
REPLY = [{"role": "assistant", "content": "a"}]


@pytest.fixture(scope="module")
def scorer():
    with make_scorer(["math", {"name": "length", "limit": 9}]) as scorer:
        yield scorer


@pytest.fixture
def read(scorer, tmp_path):
    def read(rows, **settings):
        path = str(write_jsonl(tmp_path / "a.jsonl", rows))
        return read_prompt_sets(DataSettings(**{"train": path} | settings), scorer, training=True)

    return read


@pytest.mark.parametrize(
    ("row", "settings", "prompt"),
    [
        ({"question": "q", "target": "a"}, {}, "q"),
        ({"Problem": "q", "SOLUTION": "a"}, {}, "q"),
        ({"problem": "q", "solution": "the working", "answer": "a"}, {}, "q"),
        ({"prompt": ASKED, "question": "raw", "solution": "a"}, {}, ASKED),  # TRL's
        (
            {"prompt": ASKED, "answer": "raw", "reward_model": {"style": "rule", "ground_truth": "a"}},
            {},
            ASKED,
        ),  # verl's
        ({"messages": ASKED, "answer": "a"}, {}, ASKED),
        ({"messages": ASKED + REPLY}, {}, ASKED),
        ({"messages": [*ASKED, {"role": "assistant", "content": "the working"}], "answer": "a"}, {}, ASKED),
        ({"prompt": ASKED + REPLY, "answer": "a"}, {}, ASKED + REPLY),
        ({"prompt": repr(ASKED), "answer": "a"}, {}, ASKED),
        ({"prompt": str(numpy.array(ASKED * 2)), "answer": "a"}, {}, ASKED * 2),
        ({"My Text": "q", "gold": {"value": "a"}}, {"prompt_field": "my_text", "answer_field": "gold.value"}, "q"),
    ],
)
def test_the_prompt_and_the_answer_are_found(read, row, settings, prompt):
    (problem,) = read([row], **settings)[0][0].problems
    assert (problem.content, problem.answer) == (prompt, "a")


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"question": "a", "problem": "b", "answer": 1}, {}, "data.prompt_field to one of: question, problem"),
        ({"prompt": "a", "solution": "b", "target": 1}, {}, "data.answer_field to one of: solution, target"),
        ({"Prompt": "a", "PROMPT": "b", "answer": 1}, {}, "one of: Prompt, PROMPT"),
        ({"text": "a", "answer": 1}, {}, "no column 'prompt'. Set data.prompt_field to one of: answer, text"),
        ({"prompt": "a", "answer": 1}, {"answer_field": "gold"}, "no column 'gold'.* one of: answer, prompt"),
        ({"prompt": repr(ASKED)[:-3], "answer": 1}, {}, "line 1: prompt is .* a list of messages"),
        ({"prompt": None, "answer": 1}, {}, "a.jsonl, line 1: prompt is empty"),
    ],
)
def test_an_unclear_column_lists_the_candidates(read, row, settings, message):
    with pytest.raises(InputError, match=message):
        read([row], **settings)


def test_an_answer_that_no_reward_uses_need_not_be_clear(read, tmp_path):
    source = {"path": str(tmp_path / "a.jsonl"), "rewards": ["length"]}
    assert read([{"prompt": "a", "solution": "b", "target": 1}], train=source)[0][0].problems[0].answer is None


def test_long_prompts_and_unreadable_golds_are_dropped_and_named(read, scorer):
    rows = [{"prompt": "abcd", "answer": 1}, {"prompt": "abcde", "answer": 1}, {"prompt": "a", "answer": "N/A"}]
    rows += [{"prompt": "b"}, {"prompt": "c" * 10**6, "answer": 1}]
    encoder, notes = PromptEncoder(DataSettings(train="x", chat=False), make_tokenizer()), []
    prepare(share := read(rows)[0][0], encoder, scorer, 5)
    assert [prompt.problem.content for prompt in share.prompts] == ["abcd"]
    assert re.search(r"Dropped 2 of 5 rows, for .* unreadable answer: .*a\.jsonl, lines 3, 4\.", notes[0])
    assert re.search(r"over 5 tokens: .*a\.jsonl, lines 2, 5\.", notes[1])
    with pytest.raises(InputError, match="Every remaining row"):
        prepare(read(rows)[0][0], encoder, scorer, 2)


def test_a_held_out_share_depends_on_the_prompts_alone(read):
    def split(rows):
        return [{problem.content.lower() for problem in side[0].problems} for side in read(rows, eval_fraction=0.2)]

    rows = [{"prompt": f"{word} {n}", "answer": n} for n in range(50) for word in ("add", "ADD")]
    train, held_out = split(rows)
    assert (len(train), len(held_out), train & held_out) == (40, 10, set())
    assert split(rows[::-1]) == [train, held_out]


def test_evaluation_prompts_that_occur_in_training_are_named(read, tmp_path):
    held_out = [{"question": "new", "answer": 1}, {"question": " Q\n", "answer": 1}]
    notes, path = [], str(write_jsonl(tmp_path / "b.jsonl", held_out))
    read([{"prompt": [{"role": "system", "content": "s"}, *ASKED], "answer": 1}], eval=path)
    assert re.match(r"1 of 2 evaluation prompts also occur in training.*b\.jsonl, line 2\.", notes[0])


def test_a_cut_evaluation_takes_from_every_source(read, tmp_path):
    _, held_out = read([{"prompt": "a", "answer": n} for n in range(4)], eval=[str(tmp_path / "a.jsonl")] * 2)
    kept = {share.source.title: [p.answer for p in share.problems] for share in keep_first(held_out, 3)}
    assert kept == {"a": [0, 1], "a-1": [0]}


def test_arithmetic_is_right_and_holds_out_whole_pairs(read):
    def pairs(share):
        found = [tuple(map(int, re.findall(r"\d+", problem.content))) for problem in share.problems]
        assert [int(problem.answer) for problem in share.problems] == [a + b for a, b in found]
        return found

    train, held_out = (pairs(side[0]) for side in read([], train="arithmetic", eval="arithmetic"))
    assert sorted(train + held_out) == [(a, b) for a in range(2, 31) for b in range(2, 31)]
    assert held_out
    assert not set(map(frozenset, train)) & set(map(frozenset, held_out))


def test_each_pass_covers_every_row_in_a_new_seeded_order():
    def order(seed):
        stream = PromptOrder([range(5), range(5, 20)], [None, None], seed)
        return [row for _ in range(20) for row in stream.take(3)]

    passes = [order(0)[start : start + 20] for start in (0, 20, 40)]
    assert all(sorted(rows) == list(range(20)) for rows in passes)
    assert passes[0] != passes[1] != passes[2]
    assert order(0) == order(0) != order(1)


def test_every_step_of_a_mix_has_its_weights_whatever_the_sources_sizes():
    stream = PromptOrder(["ab", range(1000)], [0.75, 0.25], seed=0)
    steps = [stream.take(8) for _ in range(50)]
    assert {sum(isinstance(item, str) for item in step) for step in steps} == {6}
    counts = Counter(item for step in steps for item in step)
    assert (counts["a"], counts["b"], len(counts)) == (150, 150, 102)


def test_reasoning_gym_tasks_are_judged_by_their_own_verifiers():
    gym = pytest.importorskip("reasoning_gym")
    tasks = [{"path": "reasoning-gym:countdown", "settings": {"size": 3}}, {"path": "reasoning-gym:leg_counting"}]
    data = DataSettings(train=tasks, eval=tasks[:1], chat=False)
    with make_scorer("reasoning_gym") as scorer:
        (countdown, legs), (held_out,) = read_prompt_sets(data, scorer, training=True)
        prepare(countdown, PromptEncoder(data, make_tokenizer()), scorer, None)
        with pytest.raises(InputError, match="nearest are: countdown"):
            read_prompt_sets(DataSettings(train="reasoning-gym:countdwn"), scorer, training=True)
        with pytest.raises(InputError, match="Its settings are: min_numbers"):
            read_prompt_sets(DataSettings(train=tasks[0] | {"settings": {"sise": 1}}), scorer, training=True)
    assert [len(share.problems) for share in (countdown, legs, held_out)] == [3, 2000, 3]
    entry, problem = gym.create_dataset("countdown", size=3, seed=1)[0], countdown.problems[0]
    assert problem.content == entry["question"]
    texts = [f"So: <answer>({entry['answer']})</answer>", "<answer>1 + 1</answer>"]  # the first is not the gold's text
    samples = [reward_input(text, answer=problem.answer, columns=problem.columns) for text in texts]
    assert totals("reasoning_gym", samples) == [1, gym.get_score_answer_fn("countdown")("1 + 1", entry)]
