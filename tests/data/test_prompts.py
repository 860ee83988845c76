import pytest

from grpo import InputError
from grpo.config.data import DataSettings
from grpo.data.layout import TableLayout
from grpo.data.problems import read_problem
from grpo.data.prompts import PromptEncoder
from grpo.data.template import check_template, fill_template
from tests.support.tiny import make_tokenizer

pytestmark = pytest.mark.quick

CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "user", "content": "c"}]


def rendered(prompt, tokenizer=None, **settings):
    tokenizer, data = tokenizer or make_tokenizer(), DataSettings(train="x", **settings)
    layout = TableLayout("file", "row", (), data.sources(False)[0], (), ("prompt",), None)
    problem = read_problem(layout, (3, {"prompt": prompt, "Topic": "sums"}))
    return tokenizer.decode(list(next(PromptEncoder(data, tokenizer).encode([problem])).token_ids))


def test_a_chat_prompt_has_one_bos_although_template_and_tokenizer_each_add_one():
    assert rendered("hi") == "<s>user:hi<end>assistant:"


@pytest.mark.parametrize(
    ("wrap", "prompt", "expected"),
    [("<s> $A", "hi", "<s>hi"), ("<s> $A", "<s>hi", "<s>hi"), ("$A", "hi", "hi"), ("<s> $A </s>", "hi", "<s>hi")],
)
def test_a_plain_prompt_has_the_bos_that_its_model_expects_and_no_eos(wrap, prompt, expected):
    assert rendered(prompt, make_tokenizer(chat=False, wrap=wrap)) == expected


def test_a_chat_model_can_take_plain_prompts():
    assert rendered("hi", chat=False, prompt_template="q:{prompt} a:") == "<s>q:hi a:"


def test_the_system_prompt_and_the_template_apply_to_messages():
    text = rendered(CHAT, system_prompt="be brief", prompt_template="{topic}:{prompt}!")
    assert text == "<s>system:be brief<end>user:a<end>assistant:b<end>user:sums:c!<end>assistant:"
    assert CHAT[2]["content"] == "c"


def test_a_row_keeps_its_own_system_message():
    text = rendered([{"role": "system", "content": "own"}, CHAT[0]], system_prompt="other")
    assert text == "<s>system:own<end>user:a<end>assistant:"


def test_a_final_assistant_message_is_continued():
    assert rendered(CHAT[:2]) == "<s>user:a<end>assistant:b"


@pytest.mark.parametrize("prompt", [None, "", " ", 5, [], [{"role": "user"}], ["hi"], "\ud83d"])
def test_what_is_no_prompt_is_refused_with_its_row(prompt):
    with pytest.raises(InputError, match="file, row 3"):
        rendered(prompt)


@pytest.mark.parametrize(("prompt", "settings"), [(CHAT, {}), ("hi", {"system_prompt": "x"}), ("hi", {"chat": True})])
def test_chat_features_are_refused_without_a_chat_template(prompt, settings):
    with pytest.raises(InputError, match="chat template"):
        rendered(prompt, make_tokenizer(chat=False), **settings)


def test_latex_and_the_data_pass_through_a_template_untouched():
    template = r"{prompt} \boxed{} \boxed{answer} \frac{a}{b} \boxed{{}} {{answer}} {1, 2}"
    check_template(template, {"prompt", "answer"}, "question", "answer")
    filled = fill_template(template, {"prompt": "{answer}", "answer": "42"})
    assert filled == r"{answer} \boxed{} \boxed{answer} \frac{a}{b} \boxed{} {answer} {1, 2}"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{prompt} {answer}", "show the model the answer"),
        ("{questoin}", "no column 'questoin'"),
        ("hi", "placeholder"),
        (r"Q: {question}\nA:", "line break"),
    ],
)
def test_a_bad_template_is_refused(template, message):
    with pytest.raises(InputError, match=message):
        check_template(template, {"question", "answer"}, "question", "answer")
