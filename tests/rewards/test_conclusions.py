"""The ways in which models state an answer, take it back, and give its size."""

import pytest

from rewards.builtin.math_reward import math_reward
from rewards.builtin.multiple_choice import MultipleChoice

pytestmark = pytest.mark.quick
CHOICE = MultipleChoice("ABCDEFGHIJ", None)


def paid(completion, question=None):
    """Those of a few golds that the completion earns, by value or by letter."""
    values = [gold for gold in (3, 9, 27, 81) if math_reward(completion, gold, question)]
    return values + [letter for letter in [CHOICE.chosen(completion, question)] if letter]


@pytest.mark.parametrize(("answer", "other"), [(27, 9), ("C", "A")])
@pytest.mark.parametrize(
    "frame",
    [
        *("<Solution>{0}</Solution>", "<final_answer>\n{0}\n</final_answer> Not {1}.", "[ANSWER]{0}[/ANSWER] {1}"),
        *("<|begin_of_box|>{0}<|end_of_box|>", "<answer>{1}</answer><result>{0}</result>", "Answer - {0}"),
        *("# Answer\n{0}\n\nSome say {1}.", "**Final Answer**\n\n> {0}\n\nWhy {1}?", "#### Final answer\n{0}"),
        *("The answer to this puzzle is most certainly {0}. Many get {1}.", "So the answer here would be {0}."),
        *("所以答案为{0}，而不是{1}。", "【答案】{0}", "答案不是{1}，答案应该是{0}。", "## 最终答案\n{0}"),
        *("The answer is {1}. Wait, I misread it. It is {0}.", "\\boxed{{{1}}}\n\nActually, it should be {0}."),
        *("The answer is {1}. No, {0}.", "答案是{1}。不对，答案是{0}。", "Answer: {1}. Scratch that: {0}."),
        *("The answer is {0}. Some say {1}, but that is wrong.", "The answer is {0}. Wait, {1}? No. Yes, I keep it."),
        *("The answer is {0}. Hmm, let me see. That is right.", "The answer is {0}. Tell me if I made a mistake."),
    ],
)
def test_an_answer_is_found_in_any_frame(frame, answer, other):
    assert paid(frame.format(answer, other)) == [answer]


@pytest.mark.parametrize("answer", [27, "C"])
@pytest.mark.parametrize(
    "frame",
    [
        *("The answer is {}. That is wrong.", "\\boxed{{{}}} Hmm. I take that back.", "I doubt it: the answer is {}?"),
        *("<answer>{}</answer>\nOops, that's not right.", "The answer is {}, but that is incorrect."),
        *("I don't believe that the answer is {}.", "答案不可能是{}。", "答案是{}。等等，我算错了。", "{}是错误的。"),
        *(
            "<SOLUTION>not {}</SOLUTION>",
            "$\\boxed{{{0}}}$ (or possibly {1})",
            "答案是{0}或者{1}。",
            "## Final Answer\n{0}, or maybe {1}",
        ),
    ],
)
def test_what_is_denied_or_withdrawn_earns_nothing(frame, answer):
    assert answer not in paid(frame.format(answer, 9 if answer == 27 else "A"))


@pytest.mark.parametrize(
    "completion",
    [
        "The answer is 27. Wait, let me check: 27 / 3 = 9.",
        "## Final Answer\nThere are **27** pens.\n\nCheck: 27 / 9 = 3",
        "<solution>\n3 boxes hold 9 pens each, and no pen is lost.\nSo there are 27.\n</solution>",
        "答：一共有27支。验算：27÷9=3",
    ],
)
def test_working_and_checks_are_no_answer(completion):
    assert paid(completion) == [27]


@pytest.mark.parametrize(
    ("completion", "choice"),
    [
        *(
            (text, "C")
            for text in ("I'll go with (C).", "We pick option C, Rome.", "Hence it's C.", "故选C", "C项正确")
        ),
        ("That matches choice C.", "C"),
        ("That leaves C as the best one.", "C"),
        ("It was built in **C) Rome**.", "C"),
        ("A, B and D are ports, which leaves C.", "C"),
        ("I would choose A. Hmm, I'd switch to C.", "C"),
        ("答案是C（罗马）。", "C"),
        ("I choose C, though A is just as likely.", None),
        ("A is wrong. C (Rome) is the best answer. D is too far.", "C"),
        ("A. Oslo\nB. Bern\nC. Rome\nD. Riga\n\n**C. Rome**", "C"),
        ("Answer: C\n\nA. Oslo. This is incorrect.\nB. Bern. This is wrong.", "C"),
        ("Answer: C. No, as Rome is inland.", "C"),
        *(
            (text, None)
            for text in ("We can rule out option C.", "Oranges have vitamin C.", "不选C", "A or C is correct.")
        ),
        ("A is correct. C is correct.", None),
        ("A. Oslo\n\nB. Bern\n\nC. Rome", None),
    ],
)
def test_a_closing_sentence_chooses(completion, choice):
    assert CHOICE.chosen(completion) == choice


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        (r"$\boxed{2.7}$ billion", 2_700_000_000, 2.7),
        (r"\boxed{27} \times 10^{3}", 27_000, 27),
        (r"\boxed{2} hundred thousand", 200_000, 200),
        (r"\boxed{27}万元", 270_000, 27),
        ("答案是1亿2000万。", 120_000_000, 20_000_000),
        ("答案是3万5千。", 35_000, 3),
        ("答案是2.5千万", 25_000_000, 2500),
        ("答案是3千米。", "3000 m", "3 m"),
        ("答案是4分之3。", 0.75, 3),
        ("答案是负3。", -3, 3),
        (r"\boxed{2700 \text{ m}}", "2.7 km", "2700 km"),
        (r"\boxed{27} minutes", "27 min", "27 hours"),
        ("It is 27 cm².", "27 square centimetres", "27 cm"),
        ("The answer is 27 mph.", "27 miles per hour", "27 km/h"),
        ("The answer is 27°C.", "27 degrees Celsius", "27°F"),
        ("The answer is 27 dollars per day.", "27 dollars", "27 cents"),
        (r"\boxed{27\,\text{kJ}}", r"27000\ \mathrm{J}", r"27\ \mathrm{kg}"),
    ],
)
def test_magnitudes_and_units_belong_to_the_value(completion, right, wrong):
    assert (math_reward(completion, right), math_reward(completion, wrong)) == (1, 0)


def test_a_number_that_the_question_gave_is_passed_over_for_a_new_one():
    assert paid("She needs 27 days to read all 81 pages.", "She reads 3 of 81 pages a day. For how long?") == [27]


def test_the_questions_own_magnitude_may_be_said_or_left_out():
    for question, said in (("How many million live there?", r"\boxed{27} million"), ("一共多少万人？", "答案是27万人")):
        assert math_reward(said, 27, question) == 1
    assert math_reward("27 million", 27_000_000, "How many million live there?") == 1


@pytest.mark.parametrize(
    ("form", "gold", "asked_for"),
    [
        ("3^{4}", 81, "What is 3 to the power of 4?"),
        ("9^2", 81, "What is 9 squared?"),
        ("4!", 24, "Find 4 factorial."),
        (r"\binom{9}{4}", 126, "What is 9 choose 4?"),
        (r"\sqrt{81}", 9, "What is the square root of 81?"),
        ("3^4 - 1", 80, "Compute $3^4-1$."),
        (r"4 \cdot 3^4", 324, "Evaluate 4 * 3^4."),
    ],
)
def test_a_closed_form_is_paid_unless_the_question_posed_it(form, gold, asked_for):
    boxed, question = rf"\boxed{{{form}}}", "Of 81 cards, 9 are dealt to 3 or 4 players. In how many ways?"
    assert [math_reward(boxed, gold, question), math_reward(boxed, gold + 1, question)] == [1, 0]
    assert [math_reward(boxed, gold, asked_for), math_reward(f"${form} = {gold}$", gold, asked_for)] == [0, 1]


@pytest.mark.parametrize("form", ["(20+7)^1", r"\sqrt{(20 + 7)^2}", "20^{1} + 7", r"3 \times 9"])
def test_plain_arithmetic_in_disguise_is_still_undone(form):
    assert math_reward(rf"\boxed{{{form}}}", 27) == 0
