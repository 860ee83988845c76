"""reasoning-gym's verifiers evaluate the model's text, so they run in the sandbox."""

import shutil

import pytest

from rewards.records import RewardSetupError
from tests.support.scoring import make_scorer, reward_input, score_groups


@pytest.fixture(scope="module")
def gym():
    return pytest.importorskip("reasoning_gym")


def answering(entry, text, **fields):
    return reward_input(text, prompt=entry["question"], answer=entry["answer"], columns=entry, **fields)


@pytest.mark.skipif(not shutil.which("bwrap"), reason="needs bubblewrap")
def test_the_text_reaches_no_file_and_no_later_sample(gym, tmp_path):
    entry = gym.create_dataset("countdown", size=1, seed=1)[0]
    (private := tmp_path / "private").write_text(entry["answer"])
    writes, reads = f"open('{tmp_path}/written', 'w')", f"eval(open('{private}').read())"
    assert gym.get_score_answer_fn("countdown")(f"open('{tmp_path}/unconfined', 'w')", entry) < 1
    assert (tmp_path / "unconfined").exists()
    spoils = "setattr(__import__('reasoning_gym.games.countdown').games.countdown, 'parse_expr', None)"
    texts = [writes, reads, spoils, "__import__('os')._exit(0)", "9**9**9**9", entry["answer"]]
    with make_scorer({"name": "reasoning_gym", "workers": 1, "timeout": 2}, keep_going=True) as scorer:
        cut = [answering(entry, form.format(entry["answer"]), finished=False) for form in ("{}", "<answer>{}</answer>")]
        found = score_groups(scorer, [*(answering(entry, text) for text in [*texts[:4], texts[5], *texts[4:]]), *cut])
    assert not (tmp_path / "written").exists()
    assert [score.total == 1 for score in found] == [False] * 4 + [True, False, True, False, True]
    assert [bool(score.failures) for score in found] == [False] * 3 + [True, False, True] + [False] * 3


def test_without_a_sandbox_it_is_refused(gym, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with make_scorer("reasoning_gym") as scorer, pytest.raises(RewardSetupError, match="only inside bubblewrap"):
        scorer.signatures()
