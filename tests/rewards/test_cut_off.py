"""A sample that ran into the token limit is paid only for an answer that it had marked and finished."""

import pytest

from tests.support.scoring import reward_input, totals

pytestmark = pytest.mark.quick
# A completion, and what it earns when it was cut off. Each earns 1 if it ended there by itself.
NUMBERS = {
    "7 * 5 = 35": 0,
    "One shelf has 35 books, and the other has": 0,
    "It is 35. Let me look at": 0,
    "The answer is 35": 0,
    "The answer is 35.": 0,
    "Answer:\n7 * 5 = 35\nThen": 0,
    "#### 35": 0,
    "<answer>35": 0,
    "Answer: 35,": 0,
    "The answer is 35. Let me look at": 1,
    "The answer is **35**, because there are": 1,
    "#### 35\n": 1,
    "#### 35\nThat was": 1,
    "So \\boxed{35} is what": 1,
    "<answer>35</answer> and": 1,
}
LETTERS = {
    "C": 0,
    "Let me see.\nC": 0,
    "C. The river is": 0,
    "The answer is C": 0,
    "<answer>C": 0,
    "The answer is C. The river": 1,
    "The answer is (C)": 1,
    "Answer: C\n": 1,
    "\\boxed{C} since": 1,
    "<answer>C</answer>": 1,
}


@pytest.mark.parametrize(
    ("reward", "gold", "cases"),
    [
        ("math", 35, NUMBERS),
        ("multiple_choice", "C", LETTERS),
        ("exact_match", 35, {"35": 0}),
        ({"name": "regex", "pattern": r"Result: (\d+)", "compare": True}, 35, {"Result: 35": 0, "Result: 35, and": 1}),
    ],
)
def test_what_is_paid(reward, gold, cases):
    cut, whole = ([reward_input(text, answer=gold, finished=ended) for text in cases] for ended in (False, True))
    found = totals(reward, cut, whole)
    assert dict(zip(cases, found, strict=False)) == cases
    assert found[len(cases) :] == [1] * len(cases)


def test_no_cut_of_a_wrong_answer_is_paid():
    wrong = [
        "5 * 70 = 350, so the answer is 350.",
        "The answer is 35 million.",
        "#### 35,000\n",
        "#### 35.5\n",
        "Answer: 35/2. So",
    ]
    cuts = [reward_input(text[:end], answer=35, finished=False) for text in wrong for end in range(len(text))]
    assert not any(totals("math", cuts))


@pytest.mark.parametrize(("reward", "gold", "cases"), [("math", 35, NUMBERS), ("multiple_choice", "C", LETTERS)])
def test_the_length_of_the_working_makes_no_difference(reward, gold, cases):
    working = "Let me think about this with care.\n" * 20
    cut = [reward_input(working + text, answer=gold, finished=False) for text in cases]
    assert dict(zip(cases, totals(reward, cut), strict=True)) == cases
