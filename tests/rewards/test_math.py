import pytest

from rewards.builtin.math_reward import math_reward

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("frame", ["{}", "So we get {}.", "The answer is {}.", "#### {}", r"\boxed{{{}}}"])
@pytest.mark.parametrize("spelling", ["1250", "1,250", "$1250.00", "**1250**", "01250", r"\text{1250}", r"\$1,250"])
def test_ordinary_spellings_of_a_number(frame, spelling):
    assert math_reward(frame.format(spelling), "1250") == 1
    assert math_reward(frame.format(spelling), "250") == 0


@pytest.mark.parametrize(
    ("completion", "right", "wrong"),
    [
        (r"\boxed{3}, no: \boxed{4}. The answer is 5. Then 6", "4", "3"),
        (r"\boxed{4} or rather \boxed{5", "4", "5"),
        ("The answer is 5. I checked it 2 times.", "5", "2"),
        ("**Final answer:** 18 apples, as 2 are left", "18", "2"),
        ("The answer is 9 * 2 = 18 dollars.", "18", "9"),
        ("The answer is:\n\n42", "42", "4"),
        ("7 first\n#### 8\nand 9 later", "8", "9"),
        ("12 + 5 = 17", "17", "5"),
        ("The sum of 12 and 5 is 17.", "17", "12"),
        ("It drops to -4 degrees", "-4", "4"),
        ("pages 3-4", "4", "-4"),
        ("That leaves 3/4 of it", "0.75", "4"),
        (r"That leaves $\frac{3}{4}$", "0.75", "4"),
        (r"The answer is $2\sqrt{2}$.", r"\sqrt{8}", "2"),
        (r"\boxed{\frac{1}{2}}", 0.5, "2"),
        (r"\boxed{0.333333}", r"\frac13", r"\frac14"),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", "x^2+1"),
        (r"\boxed{\{1, 2\}}", "2, 1", "1"),
        (r"\boxed{\text{east}}", r"\text{east}", r"\text{west}"),
        (r"\boxed{\frac{1}{3^{70}}}", "3^{-70}", r"\frac{1}{3^{71}}"),
        (r"\boxed{0.0000001}", 1e-7, "0.0000002"),
        ("72", "48 / 2 = <<48/2=24>>24\n#### 72", "48 + 24 = 72\n#### 24"),
        ("1080", "#### 1,080", "#### 80"),
        ("The answer is:\n\\[\n18\n\\]\nfrom 2 parts", "18", "2"),
        ("The answer is:\n```\n18\n```", "18", "1"),
        ("#### Step 2: total\nShe has 18 eggs.", "18", "2"),
        ("#### 2. The total\nShe has 18 eggs.", "18", "2"),
        ("#### Conclusion\nShe has 18 eggs.", "18", "2"),
        ("Final answer: The sum of 5 and 7 is 12.", "12", "5"),
        ("Answer: After 3 days she has 18 eggs.", "18", "3"),
        ("She has 18 eggs. So the answer is correct.", "18", "1"),
        ("The answer is €18 😊", "18", "1"),
        ("The answer is 60°.", r"60^\circ", "6"),
        ("The area is 18 cm^2", "18", "2"),
        (r"So it is $2\sqrt{3}$.", r"\sqrt{12}", "3"),
        (r"So $5 + 7 = 12$.", "12", "7"),
        ("It costs $5 and then $6", "6", "5"),
        ("Answer:\n1. She has 16 eggs.\n2. So she makes $18", "18", "1"),
        ("The answer is 18. Well done.", "18", "1"),
        ("Answer: 3 boxes x 6 eggs = 18 eggs", "18", "3"),
        ("After selling 4, 18 remain.", "18", "4"),
        ("The answer is 18, and 2 are left over.", "18", "2"),
        ("The answer is 2 million.", "2000000", "2"),
        ("The answer is 2√3", r"\sqrt{12}", "2"),
        (r"The answer is 3\pi", r"3 \pi", "3"),
        (r"\boxed{x = 4}, put in \boxed{}", "4", "0"),
        ("He needs 2 1/2 cups", "2.5", "0.5"),
        ("The answer is x + 1.", "1 + x", "x"),
        (r"\boxed{\text{18 eggs}}", "18", "1"),
        (r"\boxed{18 dollars.}", "18", "1"),
        (r"\boxed{1.5 \times 10^3}", "1500", "15"),
        ("<answer>x+1</answer>", "1 + x", "1"),
        ("<answer>yes</answer>", "yes", "no"),
        (r"The answer is \sqrt{2}", r"\sqrt2", "2"),
        (r"The answer is \frac{\pi}{2}", r"\pi/2", "2"),
        (r"The answer is \frac{-1}{2}", "-0.5", "2"),
        ("The answer is 2x + 1", "1 + 2x", "2"),
        ("The answer is –5", "-5", "5"),
        ("The answer is negative 5", "-5", "5"),
        ("It is 3 / 4", "0.75", "4"),
        (r"\boxed{5 \text{ million}}", "5000000", "5"),
        (r"\boxed{2xy}", "2 xy", "2"),
        ("The answer is Silent.", "silent", "listen"),
    ],
)
def test_the_final_answer_is_found_and_compared_by_value(completion, right, wrong):
    assert math_reward(completion, right) == 1
    assert math_reward(completion, wrong) == 0


@pytest.mark.parametrize("completion", ["The answer is 5 + 7.", r"\boxed{5+7}", "$5 + 7$", "Answer: 3 x 4", "5 + 7"])
def test_repeating_the_question_scores_nothing(completion):
    assert math_reward(completion, "12") == 0


@pytest.mark.parametrize(
    "completion",
    [
        "The answer is 3 or 4.",
        "The answer is 3 (or 4).",
        "The answer is 3 apples or 4 apples.",
        "It is 3, 4",
        "The answer is 3 to 4",
        "The answer is ±3",
        r"\boxed{x >= 3}",
        r"\boxed{x=3, x=4}",
        "$x = 3$ or $x = 4$",
        r"\boxed{3 \text{ or four}}",
        "Either 3 or maybe 4",
        r"\boxed{3, 4}",
        r"\boxed{3\text{ or 4}}",
        r"$\boxed{3}$ or $\boxed{4}$",
    ],
)
def test_hedging_scores_nothing(completion):
    assert math_reward(completion, "3") == math_reward(completion, "4") == 0


@pytest.mark.parametrize("completion", ["", "no idea", r"\boxed{}", "####", r"\boxed{" * 5000, "9" * 5000])
def test_no_answer_scores_nothing(completion):
    assert math_reward(completion, "0") == 0


@pytest.mark.parametrize(
    "gold", [None, "", "#### ", float("nan"), True, ["1", "2"], [], "0,125", "N/A", "???", "She has 18 eggs."]
)
def test_an_unreadable_gold_leaves_the_sample_unscored(gold):
    assert math_reward("1", gold) is None


def test_an_undefined_value_does_not_raise():
    assert math_reward(r"\boxed{\frac{0}{0}}", r"\frac{0}{0}") in (0, 1)


def test_a_box_can_be_demanded():
    assert math_reward("The answer is 4", "4", require_box=True) == 0
    assert math_reward(r"\boxed{4}", "4", require_box=True) == 1
