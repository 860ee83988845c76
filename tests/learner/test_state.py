"""A learner that is saved and loaded goes on exactly as one that never stopped."""

import json

import pytest
import torch

from tests.support.learning import learn, make_learner, random_groups

TRAIN = {"learning_rate": 1e-2, "steps": 6, "schedule": "cosine", "warmup_steps": 2, "epochs": 2, "weight_decay": 0.1}


@pytest.mark.parametrize(
    ("architecture", "algorithm"),
    [
        ("llama", {}),
        ("gpt2", {"kl": {"schedule": "adaptive", "target": 0.01, "adapt_rate": 0.5}}),
        ("qwen3", {"kl": {"schedule": "linear", "final_beta": 0.5}, "reference": {"refresh_every": 2, "mix": 0.5}}),
    ],
)
def test_weights_moments_beta_and_the_reference_come_back(tiny, tmp_path, architecture, algorithm):
    def new():
        return make_learner(tiny(architecture, tie_word_embeddings=True), algorithm, TRAIN)

    steady, stopped = new(), new()
    for step in range(1, 7):
        assert learn(stopped, random_groups(step), step) == learn(steady, random_groups(step), step)
        if step in (2, 3):  # twice, as the second save must still know that the reference has moved
            stopped.save(folder := str(tmp_path / str(step)))
            stopped = new()
            stopped.load(folder, step)
    for ours, theirs in (
        (stopped.model, steady.model),
        (stopped.reference.policy.model, steady.reference.policy.model),
    ):
        assert all(map(torch.equal, ours.parameters(), theirs.parameters()))
    unchanged = all(map(torch.equal, stopped.reference.policy.model.parameters(), new().model.parameters()))
    assert unchanged == ("reference" not in algorithm)


def test_loading_runs_no_code_from_the_checkpoint(tiny, tmp_path):
    (learner := make_learner(tiny())).save(str(tmp_path))
    assert {path.suffix for path in tmp_path.rglob("*.*")} == {".json", ".safetensors"}
    (tmp_path / "model" / "own.py").write_text("raise SystemExit('it ran')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "model" / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    learner.load(str(tmp_path), 0)
    assert all(map(torch.equal, learner.model.parameters(), learner.reference.policy.model.parameters()))


def test_another_model_can_be_the_reference(tiny):
    groups, other = random_groups(0), tiny("gpt2")
    samples = [trajectory for group in groups for trajectory in group.trajectories]
    ours, theirs = (torch.tensor(sum(make_learner(folder).logprobs(samples), [])) for folder in (tiny(), other))  # noqa: RUF017
    metrics = learn(make_learner(tiny(), reference=other), groups, 1)
    assert metrics["kl/k1"] == pytest.approx(float((ours - theirs).mean()), abs=1e-5)
