"""What the words, units and typography around an answer do to it."""

import pytest

from rewards.builtin.math_reward import math_reward
from rewards.builtin.multiple_choice import MultipleChoice

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    "held",
    [
        *(r"27\ \Omega", r"27\,\text{k}\Omega", r"27 \mu m", r"27\,\mu\text{F}", r"27\text{ T}", r"R = 27\,\Omega"),
        *(r"27\ \mathrm{m\,s^{-2}}", r"27\,\mathrm{kg \cdot m/s}", r"\frac{54}{2}\,\mathrm{J/K}", r"27^{\text{th}}"),
        *(r"27^\text{th}", r"\Large 27", r"\mathsf{27}", r"\texttt{27}", r"\bm{27}"),
    ],
)
def test_a_unit_or_a_font_leaves_a_boxed_number_as_it_is(held: str) -> None:
    assert [math_reward(rf"\boxed{{{held}}}", gold) for gold in (27, 28, 2)] == [1, 0, 0]


@pytest.mark.parametrize("held", ["27T", r"27\mu", r"27\text{M}", r"27^{\text{m}}", r"20 + 7\,\Omega", r"27\mathrm{i}"])
def test_a_factor_is_no_unit(held: str) -> None:
    assert math_reward(rf"\boxed{{{held}}}", 27) == 0


@pytest.mark.parametrize("frame", ["The answer is {}.", r"\boxed{{\text{{{}}}}}"])
@pytest.mark.parametrize(
    "said",
    [
        *("27 hundreds", "27 twelfths", "27 twentieths", "27 point five", "27 to the fourth", "27 raised to itself"),
        *("27 root 3", "27 over 4", "54 over 27", "under 27", "double 27", "cube root 27", "anything except 27"),
        *("∛27", "log base 3 of 27", "27⅜", "27 e^3", "27 - arcsin(1)", "27, or else 28", "26 or it might be 27"),
    ],
)
def test_words_and_signs_that_make_another_value(frame: str, said: str) -> None:
    assert math_reward(frame.format(said), 27) == 0


@pytest.mark.parametrize(
    ("completion", "gold"),
    [
        ("The answer is $27 over 3 days.", "27"),
        ("The cost is spread over 27 days.", "27"),
        ("Half: 27", "27"),
        ("It is 27 rather than 25.", "27"),
        ("The answer is indeed 27. That took 2 steps.", "27"),
        ("The answer is 3 over 4.", "0.75"),
        ("He needs 1⅜ cups.", "1.375"),
        ("It is 2.7 * 10**-4", "0.00027"),
        ("It is 2.7 X 10^4", "27000"),
        ("So the side is 1 + sqrt(3).", r"1+\sqrt{3}"),
        ("The area is 9 pi.", r"9\pi"),
        ("The set is (-inf, 1) U (4, inf).", r"(-\infty, 1) \cup (4, \infty)"),
    ],
)
def test_plain_spellings_are_paid(completion: str, gold: str) -> None:
    assert math_reward(completion, gold) == 1


def test_a_multiple_is_a_unit_where_the_question_counts_in_it() -> None:
    assert math_reward("27 hundreds", 27, "How many hundreds are in 2700?") == 1
    assert math_reward("27 dozen", 27, "How many dozens are there?") == 1
    assert math_reward("27 million", "27 million", "What is it, in millions?") == 1


def test_a_multiple_that_the_question_only_mentions_is_no_unit() -> None:
    for question, word, gold in [
        ("She has 3 dozen eggs. How many eggs is that?", "dozen", 36),
        ("2 million dollars go to 4000 people. How much does each get?", "million", 500),
        ("The jars contain hundreds of beads. How many are red?", "hundred", 27),
    ]:
        assert math_reward(f"The answer is {gold} {word}.", gold, question) == 0
        assert math_reward(f"The answer is {gold}.", gold, question) == 1


@pytest.mark.parametrize("frame", ["It cannot be {}.", "It is NOT ${}$.", r"\({}\) is wrong.", "It is not equal to {}"])
def test_a_denied_box_is_no_answer(frame: str) -> None:
    assert math_reward(frame.format(r"\boxed{27}"), 27) == 0
    assert MultipleChoice("ABCD", None).chosen(frame.format(r"\boxed{B}")) is None


@pytest.mark.parametrize(
    ("completion", "choice"),
    [
        ("The answer is B. A, C and D are too small.", "B"),
        ("The answer is B. It cannot be A, C or D.", "B"),
        ("The answer is A which is Rome.", "A"),
        ("The answer is (b) Rome.", "B"),
        ("The answer is 'B'.", "B"),
        ('{"answer": "B"}', "B"),
        ("The answer must be B.", "B"),
        (r"So \boxed{F/q}. Answer: B", "B"),
        (r"So \boxed{H - U}. Answer: B", "B"),
        (r"\boxed{B - Rome}", "B"),
        (r"\boxed{B/C}", None),
        ("The answer is A, B, C and D are possible.", None),
        ("The answer is (b) or (c).", None),
        ('The answer is "B" or "C".', None),
        ("The answer is B, but it could be D.", None),
        ("The wrong answer is B.", None),
        ("I don't think the answer is B.", None),
    ],
)
def test_a_choice_among_words(completion: str, choice: str | None) -> None:
    assert MultipleChoice("ABCDEFGHIJ", None).chosen(completion) == choice
