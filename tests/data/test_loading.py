"""From rows, in the forms that data sets publish them, to the prompts that are trained and evaluated on."""

import hashlib
import json
import re
from decimal import Decimal

import datasets
import numpy
import pyarrow
import pyarrow.parquet
import pytest

from grpo import InputError
from grpo.config.data import PYTHON_ROWS, DataSettings
from grpo.data.loading import keep_first, prepare, read_prompt_sets
from grpo.data.prompts import PromptEncoder
from grpo.runs.fingerprints import data_fingerprint
from grpo.runs.resume import changed_facts
from rewards.user_code import UserCode
from tests.support.runs import write_jsonl
from tests.support.scoring import make_scorer, reward_input, score_groups
from tests.support.tiny import make_tokenizer

pytestmark = pytest.mark.quick

ASKED = {"role": "user", "content": "q"}
CHAT = [ASKED]
REPLY = [{"role": "assistant", "content": "a"}]
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "f", "arguments": {"x": 1}}}]}
TOOLS = [{"name": "f", "properties": {"x": 1}}, {"name": "g", "properties": {"y": 2}}]
WITH_TOOLS = (
    "{% if tools is not none %}({% for t in tools %}{{ t.name }}{{ t.properties | join }}{% endfor %}){% endif %}"
    "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}{% endfor %}:{% endfor %}"
)


@pytest.fixture(scope="module")
def scorer():
    with make_scorer(["math", "exact_match", {"name": "length", "limit": 9}]) as scorer:
        yield scorer


@pytest.fixture
def load(scorer, tmp_path, notes):
    """Loads rows, the text of a CSV file or an Arrow table. A test that expects notes must clear them."""

    def load(rows, reward="math", **settings):
        if isinstance(rows, str):
            (path := tmp_path / "a.csv").write_text(rows)
        elif isinstance(rows, pyarrow.Table):
            pyarrow.parquet.write_table(rows, path := tmp_path / "a.parquet")
        else:
            path = write_jsonl(tmp_path / "a.jsonl", [{"answer": 1} | row for row in rows])
        data = DataSettings(train={"path": str(path), "rewards": [reward]}, **settings)
        (loaded,), _ = read_prompt_sets(data, UserCode(scorer, []), training=True)
        prepare(loaded, PromptEncoder(data, make_tokenizer()), scorer, None)
        return loaded

    yield load
    assert not notes


@pytest.fixture
def read(scorer, tmp_path):
    def read(rows, **settings):
        path = str(write_jsonl(tmp_path / "a.jsonl", rows))
        return read_prompt_sets(DataSettings(**{"train": path} | settings), UserCode(scorer, []), training=True)

    return read


def shown(loaded):
    return [make_tokenizer().decode(list(prompt.token_ids)) for prompt in loaded.prompts]


def answers(loaded):
    return [prompt.problem.answer for prompt in loaded.prompts]


@pytest.mark.parametrize(
    ("row", "settings", "prompt"),
    [
        ({"question": "q", "target": "a"}, {}, "q"),
        ({"Problem": "q", "SOLUTION": "a"}, {}, "q"),
        ({"problem": "q", "solution": "the working", "answer": "a"}, {}, "q"),
        ({"prompt": CHAT, "question": "raw", "solution": "a"}, {}, CHAT),  # TRL's
        (
            {"prompt": CHAT, "answer": "raw", "reward_model": {"style": "rule", "ground_truth": "a"}},
            {},
            CHAT,
        ),  # verl's
        ({"messages": CHAT, "answer": "a"}, {}, CHAT),
        ({"messages": CHAT + REPLY}, {}, CHAT),
        ({"messages": [*CHAT, {"role": "assistant", "content": "the working"}], "answer": "a"}, {}, CHAT),
        ({"prompt": CHAT + REPLY, "answer": "a"}, {}, CHAT + REPLY),
        ({"prompt": repr(CHAT), "answer": "a"}, {}, CHAT),
        ({"prompt": str(numpy.array(CHAT * 2)), "answer": "a"}, {}, CHAT * 2),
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
        ({"prompt": repr(CHAT)[:-3], "answer": 1}, {}, "line 1: prompt is .* a list of messages"),
        ({"prompt": None, "answer": 1}, {}, "a.jsonl, line 1: prompt is empty"),
    ],
)
def test_an_unclear_column_lists_the_candidates(read, row, settings, message):
    with pytest.raises(InputError, match=message):
        read([row], **settings)


def test_an_answer_that_no_reward_uses_need_not_be_clear(read, tmp_path):
    source = {"path": str(tmp_path / "a.jsonl"), "rewards": ["length"]}
    assert read([{"prompt": "a", "solution": "b", "target": 1}], train=source)[0][0].problems[0].answer is None


def test_long_prompts_and_unreadable_golds_are_dropped_and_named(read, scorer, notes):
    rows = [{"prompt": "abcd", "answer": 1}, {"prompt": "abcde", "answer": 1}, {"prompt": "a", "answer": "N/A"}]
    rows += [{"prompt": "b"}, {"prompt": "c" * 10**6, "answer": 1}]
    encoder = PromptEncoder(DataSettings(train="x", chat=False), make_tokenizer())
    prepare(loaded := read(rows)[0][0], encoder, scorer, 5)
    assert [prompt.problem.content for prompt in loaded.prompts] == ["abcd"]
    assert re.search(r"Dropped 2 of 5 rows, for .* unreadable answer: .*a\.jsonl, lines 3, 4\.", notes[0])
    assert re.search(r"over 5 tokens: .*a\.jsonl, lines 2, 5\.", notes[1])
    with pytest.raises(InputError, match="Every remaining row"):
        prepare(read(rows)[0][0], encoder, scorer, 2)


def test_the_held_out_set_depends_on_the_prompts_alone(read):
    def split(rows):
        return [{problem.content.lower() for problem in side[0].problems} for side in read(rows, eval_fraction=0.2)]

    rows = [{"prompt": f"{word} {n}", "answer": n} for n in range(50) for word in ("add", "ADD")]
    train, held_out = split(rows)
    assert (len(train), len(held_out), train & held_out) == (40, 10, set())
    assert split(rows[::-1]) == [train, held_out]


def test_a_cut_evaluation_takes_from_every_source(read, tmp_path):
    _, held_out = read([{"prompt": "a", "answer": n} for n in range(4)], eval=[str(tmp_path / "a.jsonl")] * 2)
    kept = {one.source.title: [p.answer for p in one.problems] for one in keep_first(held_out, 3)}
    assert kept == {"a": [0, 1], "a-1": [0]}


def test_arithmetic_is_right_and_holds_out_whole_pairs(read):
    def pairs(loaded):
        found = [tuple(map(int, re.findall(r"\d+", problem.content))) for problem in loaded.problems]
        assert [int(problem.answer) for problem in loaded.problems] == [a + b for a, b in found]
        return found

    train, held_out = (pairs(side[0]) for side in read([], train="arithmetic", eval="arithmetic"))
    assert sorted(train + held_out) == [(a, b) for a in range(2, 31) for b in range(2, 31)]
    assert held_out
    assert not set(map(frozenset, train)) & set(map(frozenset, held_out))


def test_text_parts_give_the_same_prompt_as_a_text(load):
    parts = [{"type": "text", "text": "a b", "image": None}, {"type": "text", "text": " c"}]
    plain, split = ([{"role": "user", "content": content}] for content in ("a b c", parts))
    loaded = load([{"prompt": plain}, {"prompt": split}, {"prompt": json.dumps(split)}])
    assert [problem.content for problem in loaded.problems] == [plain] * 3


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([{"role": "user", "content": [{"type": "video", "text": "a"}]}], "part of type 'video'"),
        ([{"role": "user", "content": None}], "It must be a text"),
        ([ASKED, CALL], "ends with a tool call"),
        ("<s>user:q<end>assistant:", "data.chat to false"),
        ("user:q<end>assistant:\n", "data.chat to false"),
        ([{"role": "user", "content": "<s>user:q<end>"}], "data.chat to false"),
    ],
)
def test_a_prompt_that_would_be_misread_is_refused(load, prompt, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        load([{"prompt": prompt}])


def test_a_templated_prompt_is_used_as_it_is_without_chat_and_a_marker_may_be_mentioned(load):
    assert shown(load([{"prompt": "<s>user:q<end>assistant:"}], chat=False)) == ["<s>user:q<end>assistant:"]
    assert shown(load([{"prompt": "what is <end>?"}])) == ["<s>user:what is <end>?<end>assistant:"]


@pytest.mark.parametrize(
    "text", ['[{"role": "admin", "id": 3}] as YAML?', '[{"role": "admin"}]', f"{json.dumps([ASKED])} Is it valid?"]
)
def test_a_text_that_only_starts_like_messages_is_a_text(load, text):
    assert load([{"prompt": text}]).problems[0].content == text


def test_a_tool_call_needs_no_content(load):
    rows = [{"prompt": [ASKED, CALL, {"role": "tool", "content": "2"}]}]
    assert shown(load(rows, chat_template=WITH_TOOLS)) == ["q:f:2:"]


def test_tools_reach_the_template_and_none_are_none(load):
    cells = [TOOLS, json.dumps(TOOLS), list(map(json.dumps, TOOLS)), [], None, "[]"]
    loaded = load([{"prompt": "q", "tools": cell} for cell in cells], chat_template=WITH_TOOLS)
    assert shown(loaded) == ["(fxgy)q:"] * 3 + ["q:"] * 3
    padded = pyarrow.Table.from_pylist([{"prompt": "q", "answer": 1, "tools": TOOLS}])
    assert shown(load(padded, chat_template=WITH_TOOLS)) == ["(fxgy)q:"]


@pytest.mark.parametrize(
    ("cell", "settings", "cause"),
    [(TOOLS, {}, "ignores them"), (TOOLS, {"chat": False}, "no chat template"), ("saw", {}, "not a list")],
)
def test_tools_that_are_not_shown_get_one_note(load, cell, settings, cause, notes):
    load([{"prompt": "q", "tools": cell}] * 2, **settings)
    assert [cause in note for note in notes] == [True]
    notes.clear()


def test_candidate_columns_that_agree_in_every_row_are_not_ambiguous(load):
    rows = "question,problem,messages,solution,target\n" + f'q,q ,"{[ASKED]}",5,5\n'
    (problem,) = load(rows).problems
    assert (problem.content, problem.answer) == ("q", "5")
    with pytest.raises(InputError, match="one of: question, problem"):
        load([{"question": "q", "problem": "q"}, {"question": "q", "problem": "r"}])


def test_narrow_floats_decimals_and_lists_are_paid(load, scorer):
    columns = [
        pyarrow.array([0.1, 2.7], pyarrow.float32()),
        pyarrow.array(numpy.array([0.1, 2.7], numpy.float16)),
        pyarrow.array([[0.1], [2.7]], pyarrow.list_(pyarrow.float32())),
        pyarrow.array([Decimal("0.1"), Decimal("2.7")], pyarrow.decimal128(9, 4)),
    ]
    golds = [
        gold for column in columns for gold in answers(load(pyarrow.table({"prompt": ["a", "b"], "answer": column})))
    ]
    assert golds == [0.1, 2.7, 0.1, 2.7, [0.1], [2.7], Decimal("0.1"), Decimal("2.7")]
    pairs = zip(["0.1", "2.7"] * 4, golds, strict=True)
    samples = [reward_input(text, answer=gold, rewards=("math",)) for text, gold in pairs]
    results = score_groups(scorer, samples)
    assert not any(result.failures for result in results)
    assert [result.total for result in results] == [1] * 8


def test_only_the_narrow_floats_of_the_answers_column_are_rounded(load):
    kind = pyarrow.struct({"ground_truth": pyarrow.float32(), "wide": pyarrow.float64()})
    column = pyarrow.array([{"ground_truth": 0.1, "wide": 2.0**-20}], kind)
    other = pyarrow.array([0.1], pyarrow.float32())
    (problem,) = load(pyarrow.table({"prompt": ["a"], "reward_model": column, "other": other})).problems
    assert (problem.answer, problem.cells["reward_model"]["wide"]) == (0.1, 2.0**-20)
    assert problem.cells["other"] == float(numpy.float32(0.1))


def test_narrow_floats_from_python(scorer):
    rows = [{"prompt": "q", "answer": numpy.float32(0.1)}]
    for given in (rows, datasets.Dataset.from_list(rows)):
        data = DataSettings(train=PYTHON_ROWS)
        data.train[0].attach_rows(given)
        assert read_prompt_sets(data, UserCode(scorer, []), training=True)[0][0].problems[0].answer == 0.1


def test_decimal_commas_are_never_guessed(load, notes):
    written = ["7", "0,125", "-12,5 kg", "1 234", "1.234,5", "(1,2)", "1,2,3"]
    rows = "prompt;answer\n" + "".join(f"q;{answer}\n" for answer in written)
    with pytest.raises(InputError, match=r"line 3: .*'0,125'.*data\.decimal_comma to true if it is 0\.125"):
        load(rows)
    meant = ["7", "0.125", "-12.5 kg", "1234", "1234.5", "(1,2)", "1,2,3"]
    assert [problem.answer for problem in load(rows, decimal_comma=True).problems] == meant
    assert [problem.answer for problem in load(rows, decimal_comma=False).problems] == written
    notes.clear()  # the math reward cannot read 0,125 without a decimal comma
    assert answers(load(rows, reward="exact_match")) == written
    assert answers(load('prompt,answer\nq,"1,250"')) == ["1,250"]


def test_the_rewards_advice_comes_with_its_unreadable_golds(load, scorer, monkeypatch):
    monkeypatch.setattr(scorer, "gold_advice", lambda labels: f"Ask {labels[0]}.")
    with pytest.raises(InputError, match=r"unreadable answer\. Ask math\. Check data\.answer_field"):
        load([{"prompt": "q", "answer": "N/A"}])


def test_decimals_count_in_the_fingerprint_and_an_older_run_still_resumes(load):
    def changes(saved, loaded):
        now = {"fingerprints": {"data.train": data_fingerprint([loaded])}}
        return [change.key for change in changed_facts({"fingerprints": {"data.train": saved}}, now)]

    one, two = (load(pyarrow.table({"prompt": ["q"], "answer": [Decimal(text)]})) for text in ("1.5", "2.5"))
    saved = json.loads(json.dumps(data_fingerprint([one])))
    assert (changes(saved, one), changes(saved, two)) == ([], ["data.train"])
    row = [list(one.prompts[0].token_ids), "Decimal", {"prompt": "q", "answer": "Decimal"}]
    older = hashlib.sha256(json.dumps(row).encode() + b"\n").hexdigest()
    assert changes(older, one) == []
    assert changes(older, load(pyarrow.table({"prompt": ["r"], "answer": [Decimal("1.5")]}))) == ["data.train"]
