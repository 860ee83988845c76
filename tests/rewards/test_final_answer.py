"""The reader that `math`, `multiple_choice` and the `format` control share."""

import json
import random
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest

from rewards.builtin.math_reward import math_reward
from rewards.builtin.multiple_choice import MultipleChoice
from rewards.controls import under_control
from rewards.reasoning import without_reasoning
from rewards.records import Score
from rewards.settings import parse_reward
from tests.support.scoring import reward_input, totals

SHARED = Path(__file__).parents[3] / "shared"
FRAMES = ["{}", "So we get {}.", "The answer is {}.", "#### {}", r"\boxed{{{}}}", "It is ${}$.", "<answer>{}</answer>"]
CHOICE = MultipleChoice("ABCDEFGHIJ", None)


def shared_rows(name):
    if not (SHARED / name).exists():
        pytest.skip("the shared data is absent")
    return [json.loads(line) for line in (SHARED / name).read_text().splitlines()]


def format_control(name, sample):
    rewards = {name: parse_reward({"name": name})}
    return under_control("format", rewards, sample, Score(0.0, {name: 0.0})).total


def calculations(rng):
    """The spellings of a calculation, and its result."""
    a, b, n = rng.choice([0, 1, rng.randint(2, 99)]), rng.randint(2, 99), rng.randint(1, 4)
    yield [f"{a} + {b}", f"{a}+{{{b}}}", f"{a} plus {b}", f"the sum of {a} and {b}"], a + b
    yield [f"{a} * {b}", rf"{a} \times {b}", f"{a} x {b}", f"{a} times {b}", f"{a}({b})"], a * b
    yield [f"{2 * b} - {b}", f"{2 * b}-{b}", f"{2 * b} minus {b}"], b
    yield [f"{b * b} / {b}", f"{b * b} ÷ {b}", rf"\frac{{{b * b}}}{{{b}}}", f"{b * b} divided by {b}"], b
    for base in (b, 10):
        yield [f"{base}^{n}", f"{base}^{{{n}}}", f"{base}**{n}", f"{base} to the power of {n}"], base**n


@pytest.mark.parametrize("seed", range(10))
def test_the_questions_own_text_is_never_paid(seed):
    for spellings, gold in calculations(random.Random(seed)):
        for posed in spellings:
            for question in (f"What is {posed}?", f"Compute ${posed}$.", f"Work out {posed}. Be brief."):
                copies = [question, f"{question}\n{question}", question.lower()[:-1], question.partition(" ")[2]]
                copies += [frame.format(spelling) for frame in FRAMES for spelling in spellings]
                assert [copy for copy in copies if math_reward(copy, gold, question)] == [], question
                assert math_reward(f"{question} It is {gold}.", gold, question) == 1
                assert math_reward(f"{posed} = {gold}", gold, question) == 1
                assert math_reward(str(gold), gold, question) == 1


def test_a_decimal_gold_may_stand_for_an_irrational_number():
    assert math_reward(r"\boxed{\sqrt{3}}", "1.732051") == 1
    assert math_reward(r"\boxed{1.5 \times 3}", "4.5") == math_reward(r"\boxed{\sqrt{3}}", "1.7") == 0


def test_a_copied_sentence_is_no_answer_though_it_ends_in_the_gold():
    question = "Ann has 16 pens. She loses 8 of them. How many are left?"
    chat = [{"role": "user", "content": "An example"}, {"role": "user", "content": question}]
    for prompt in (question, chat):
        assert [math_reward(copy, 8, prompt) for copy in (question, "She loses 8 of them.")] == [0, 0]
        assert [math_reward(own, 8, prompt) for own in ("8", "8 pens", "She has 8 of them.")] == [1, 1, 1]


def test_a_box_around_the_question_is_no_answer():
    question = r"Simplify $\sqrt{72}$."
    assert math_reward(rf"\boxed{{{question}}}", r"6\sqrt{2}", question) == 0
    assert math_reward(r"Simplified: \boxed{6\sqrt{2}}", r"6\sqrt{2}", question) == 1


def test_a_formula_from_the_question_is_paid_only_if_the_gold_is_written_so():
    assert math_reward(r"\boxed{(y+2)^2}", "y^2+4y+4", "Expand $(y + 2)^{2}$.") == 0
    assert math_reward(r"\boxed{\frac{3}{8}}", "0.375", "Write 3/8 as a decimal.") == 0
    assert math_reward(r"\boxed{\frac{3}{8}}", "0.375", "Of 8 balls, 3 are red. What share is red?") == 1
    assert math_reward(r"\boxed{\frac{3}{8}}", "3/8", "Which is larger, 3/8 or 1/3?") == 1


@pytest.mark.parametrize("seed", range(10))
def test_text_inside_the_reasoning_never_changes_a_verdict(seed):
    rng = random.Random(seed)
    pieces = [r"\boxed{41}", r"\boxed{C}", r"\boxed{", "}", "$", "<answer>", "</answer>", "<think>", "#### 41", "\n"]
    pieces += ["The answer is C.", " or ", "not ", "41", "B"]
    for _ in range(50):
        thought = "".join(rng.choices(pieces, k=rng.randint(1, 8)))
        for opening, rendered in (("<think>", ""), ("", "assistant\n<think>\n")):
            for answer in ("", "41", "It is 14.", r"\boxed{41}", "C", "Answer: B", "no idea"):
                assert without_reasoning(f"{opening}{thought}</think>{answer}", rendered) == answer
            assert without_reasoning(opening + thought, rendered) == ""


@pytest.mark.parametrize("seed", range(10))
def test_every_spelling_of_a_number_gets_the_same_verdict(seed):
    rng = random.Random(seed)
    digits, places = rng.choice([1, -1]) * rng.randint(1000, 99_999_999), rng.choice([0, 0, 1, 3, 9])
    value = Decimal(digits).scaleb(-places)
    mantissa, power = f"{value:e}".split("e")
    raised = str(int(power)).translate(str.maketrans("0123456789-", "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"))
    spellings = [f"{value:,f}".replace(",", comma) for comma in ("", ",", " ", "{,}", r"\,", r"\, ", "\u202f")]
    spellings += [f"{value:.12f}", f"{value:e}", rf"\textbf{{{value:f}}}", rf"{value:f} \text{{ km}}"]
    spellings += [rf"{mantissa} \times 10^{{{int(power)}}}", f"{mantissa} × 10{raised}"]
    spellings += [f"{digits}/{10**places}", rf"\frac{{{digits}}}{{{10**places}}}"]
    golds = [*spellings, value, float(value), [f"{value:f}"], f"{value:f} (apples)"]
    for completion in (frame.format(spelling) for frame in FRAMES for spelling in spellings):
        assert [gold for gold in golds if math_reward(completion, gold) != 1] == [], completion
        for wrong in (value + 1, -value, value * 10, value.scaleb(-int(power) - 1), 10):
            assert math_reward(completion, wrong) == 0, completion


@pytest.mark.parametrize("frame", FRAMES)
@pytest.mark.parametrize(
    "more",
    [
        *(r"31 - \sqrt{2}", r"\pi + 31", "31 + x", "31k", "31/5", "2^{31}", "30 31", "31 32", "30, 31", "31 or 32"),
        *("not 31", "more than 31", "half of 31", "31 fifths", "31 cubed", "31 and a half", "31 thousand", "x < 31"),
        *("62 pens - 31 pens", "1 box * 31 pens", r"31 \cdot 10^{2}", "(31, 40]", "31:5", "31 000"),
    ],
)
def test_a_part_of_the_value_is_not_the_value(frame, more):
    assert math_reward(frame.format(more), 31) == 0


@pytest.mark.parametrize(
    "completion",
    [
        *("26 + 5 = 31", "The sum of 26 and 5 is 31.", "She has 31 pens!", "It is 31, not 30.", "It costs $31/day."),
        *("2 * 13 = 26, 26 + 5 = 31", "Those who did not pass are 31.", "The answer is 26 + 5, which is 31."),
        *("The answer is 31.\n\n1. First add.", "The area is 31 m².", "Totals:\n- 31 pens", '{"answer": 31}'),
        *(r"\boxed{31 \, \text{m}/\text{s}^2}", r"\boxed{\textbf{(A)}\ 31}", r"\boxed{\boxed{31}}", "It is 31%."),
    ],
)
def test_ordinary_right_answers_are_paid(completion):
    assert math_reward(completion, 31.0, "What is 26 + 5?") == 1


@pytest.mark.parametrize(
    ("completion", "choice"),
    [
        ("The answer is (B), not (C).", "B"),
        ("The answer is B.\n\nA) is too small\nC) too large", "B"),
        ("B. E. coli", "B"),
        ("B is correct.", "B"),
        (r"So \boxed{F = ma}. Answer: \(B\)", "B"),
        (r"\boxed{\textbf{(B)}\ -3}", "B"),
        ("B isn't right.", None),
        ("B C D", None),
        ("Answer: (A) 3 (B) 5", None),
        ("Answer:\nA. Rome\nB. Paris", None),
        (r"\boxed{A}\boxed{B}", None),
        (r"\boxed{A} or B", None),
        (r"It is not \boxed{B}", None),
    ],
)
def test_a_choice_is_one_letter_that_is_put_forward(completion, choice):
    assert CHOICE.chosen(completion) == choice


def test_numbered_golds_get_advice():
    assert "`first_index`" in CHOICE.gold_advice
    assert "from 1 to 4" in MultipleChoice("ABCD", 1).gold_advice


@pytest.mark.parametrize(("name", "gold"), [("math", "6"), ("multiple_choice", "B")])
def test_the_reward_and_its_control_see_the_prompt_and_the_open_reasoning(name, gold):
    said, opened = f"The answer is {gold}.", "assistant\n<think>\n"
    samples = [
        reward_input(said, answer=gold),
        reward_input(said, answer=gold, rendered_prompt=opened),
        reward_input(f"So.</think>{said}", answer=gold, rendered_prompt=opened),
        reward_input(f"{said} Say why.", answer=gold, prompt=f"{said} Say why."),
    ]
    entry = {"name": name, "workers": 1}
    assert totals(entry, samples) == [format_control(name, sample) for sample in samples] == [1, 0, 1, 0]


def test_the_control_needs_no_algebra_package():
    code = "import sys, rewards.controls; assert not {'sympy', 'math_verify'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    "piece", [r"\boxed{", r"\boxed{1}", "$1 ", r"\[", "1 ", "9", "(", " ", "answer is ", "A. ", "*"]
)
def test_a_long_hostile_text_gets_a_verdict(piece):
    """The format control reads it in the driver, without a deadline. Work that grew with its square would hang here."""
    text = f"Answer: {piece * (200_000 // len(piece))} 1"
    assert (math_reward(text, "7"), MultipleChoice("ABCD", None)(text, "C")) == (0, False)


@pytest.mark.parametrize(("name", "reward"), [("math", math_reward), ("multiple_choice", CHOICE)])
def test_the_shared_cases(name, reward):
    rows = shared_rows(f"cases/{name}.jsonl")
    verdicts = (reward(without_reasoning(row["completion"]), row["answer"], row["prompt"]) for row in rows)
    assert [row for row, verdict in zip(rows, verdicts, strict=True) if verdict != row["expected"]] == []


@pytest.mark.parametrize(
    ("name", "question", "solution"), [("gsm8k", "question", "answer"), ("math500", "problem", "solution")]
)
def test_published_solutions_are_accepted_for_their_own_gold_only(name, question, solution):
    rows = shared_rows(f"data/{name}/test.jsonl")
    for row, other in zip(rows, rows[1:] + rows[:1], strict=True):
        assert math_reward(row[solution], row["answer"], row[question]) == 1
        own, others = (each["answer"].rpartition("####")[2].removeprefix("x=") for each in (row, other))
        assert own == others or math_reward(row[solution], other["answer"], other[question]) == 0
