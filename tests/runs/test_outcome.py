"""What a run says at its end."""

import json

import pytest

from grpo.config.loading import load_config
from grpo.runs.folder import RunFolder
from grpo.runs.outcome import conclude

pytestmark = pytest.mark.quick


def ending(tmp_path, capfd, passes, kept, **facts):
    """`passes` has, by step, how many of 50 prompts passed."""
    with RunFolder(load_config("quickstart", {"output_dir": tmp_path / "run"}), resume=False) as folder:
        folder.begin(0, facts)
        for step, count in passes.items():
            folder.logs.add_evaluation(step, {"pass@1": count / 50}, [], [1.0] * count + [0.0] * (50 - count))
        for step in kept:
            folder.checkpoints.path(step).mkdir()
        conclude(folder, None)
    return capfd.readouterr().err, json.loads((folder.path / "run.json").read_text())


def test_it_gives_both_gains_and_names_a_better_step_that_was_not_kept(tmp_path, capfd):
    said, facts = ending(tmp_path, capfd, {-5: 5, 0: 24, 1: 40, 2: 30, 3: 25}, kept=[2, 3])
    after, before, best, lost = said.splitlines()
    assert all(text in after for text in ("after the warm-up", "+2.0 points", "within noise"))
    assert all(text in before for text in ("before the warm-up", "+40.0 points", "beyond noise"))
    assert "step-000002, with pass@1 60.0%. It was picked on the held-out prompts" in best
    assert "Step 1 had pass@1 80.0%, and was not kept" in lost
    assert (facts["gain"]["difference"], facts["best"]) == (0.4, {"step": 2, "metric": "pass@1", "value": 0.6})


def test_it_says_so_if_the_start_was_better(tmp_path, capfd):
    assert "step 0 was better still, with pass@1 48.0%" in ending(tmp_path, capfd, {0: 24, 1: 20}, kept=[1])[0]


@pytest.mark.parametrize(
    "facts",
    [
        {"resumes": [{"step": 1, "altered": True, "changes": ["data.eval: its content has changed"]}]},
        {"fork": {"step": 1, "changes": ["eval.max_new_tokens"]}},
        {"fork": {"step": 2, "changes": [], "fork": {"step": 1, "changes": ["rewards.0.weight"]}}},
    ],
)
def test_evaluations_that_measured_different_things_are_not_compared(tmp_path, capfd, facts):
    said, saved = ending(tmp_path, capfd, {0: 5, 1: 45, 3: 25}, kept=[1, 3], **facts)
    assert "No gain is given" in said
    assert (saved["gain"], saved["best"]["step"]) == (None, 3)
