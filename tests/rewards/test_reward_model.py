"""The `reward_model` reward. Only one test gives it a process of its own, as that must import torch again."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification
from transformers.utils import logging

from rewards.builtin.reward_model import RewardModel
from rewards.records import RewardSetupError
from tests.support.scoring import reward_input, scores
from tests.support.tiny import PAD, make_model, make_tokenizer

CHAT = [{"role": "user", "content": "hi"}]


@pytest.fixture(autouse=True)
def restore_logging():
    """A reward model silences transformers for its whole process."""
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    yield
    logging.set_verbosity(verbosity)
    if had_bars:
        logging.enable_progress_bar()


def save_classifier(folder, labels, pad):
    """Returns what transformers gives for each of the tests' two samples alone."""
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "<pad>"
    config = make_model("llama", num_labels=labels, pad_token_id=pad, max_position_embeddings=64).config
    model = AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    texts = ["the prompt<end>assistant:short", "hi<end>assistant:a longer one"]
    logits = [model(torch.tensor([tokenizer.encode(f"user:{text}<end>")])).logits[0] for text in texts]
    return [(each[0] if labels == 1 else each.softmax(0)[1]).item() for each in logits]


@pytest.mark.parametrize(("labels", "pad"), [(1, PAD), (1, None), (3, PAD)])
def test_it_gives_what_transformers_gives_for_each_sample_alone(tmp_path, labels, pad):
    expected = save_classifier(tmp_path, labels, pad)
    reward = RewardModel(str(tmp_path), "cpu", "float32", "LABEL_1")
    given = reward(["the prompt", CHAT], ["short", [{"role": "assistant", "content": "a longer one"}]])
    assert given == pytest.approx(expected, abs=1e-5)
    with pytest.raises(ValueError, match="the reward model reads 64"):
        reward(["the prompt"], ["x" * 99])


def test_in_its_own_process_a_sample_that_is_too_long_fails_alone(tmp_path):
    expected = save_classifier(tmp_path, 3, PAD)
    entry = {"name": "reward_model", "model": str(tmp_path), "output": "LABEL_1"}
    results = scores(entry, ["short", reward_input("a longer one", prompt=CHAT)], ["x" * 99])
    assert [result.total for result in results[:2]] == pytest.approx(expected, abs=1e-5)
    assert "the reward model reads 64" in results[2].failures["reward_model"]


def test_a_model_without_a_reward_head_is_refused(tiny):
    with pytest.raises(RewardSetupError, match=r"no weights for score\.weight"):
        RewardModel(str(tiny()), "cpu", "float32", None)
