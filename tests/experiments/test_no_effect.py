"""A preset differs from the others when it trains, and an ablation of differences that have no effect is refused."""

import pytest
import yaml

from grpo import InputError
from grpo.config.loading import load_config
from grpo.experiments.ablation import jobs
from grpo.experiments.ablation.command import run_ablation

pytestmark = pytest.mark.quick
NO_TERM = {"algorithm.kl.term": "none"}


@pytest.mark.parametrize(
    ("overrides", "updates"),
    [
        *[(f"algorithm.name={name}", (1, 4)) for name in ("gspo", "sapo", "cispo", "dppo")],
        ("algorithm.name=gspo train.prompts_per_step=3", (1, 3)),
        ("algorithm.name=gspo train.prompts_per_step=1", (1, 1)),
        ("algorithm.name=gspo train.minibatches=1", (1, 1)),
        ("algorithm.name=gspo train.epochs=2", (2, 1)),
        ("algorithm.name=dapo", (1, 1)),
    ],
)
def test_a_preset_brings_the_updates_that_it_needs(overrides, updates):
    train = load_config("quickstart", overrides.split()).train
    assert (train.epochs, train.minibatches) == updates


@pytest.fixture
def dry_run(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "check_runs", lambda *_: [])  # which would fetch the model's files

    def run(**spec):
        (tmp_path / "spec.yaml").write_text(yaml.safe_dump({"base": "quickstart", "output_dir": "out"} | spec))
        return run_ablation(str(tmp_path / "spec.yaml"), [], resume=False, allow_changes=False, dry=True)[1]

    return run


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        ({"arms": {"a": NO_TERM, "b": {"algorithm.name": "gspo", "train.minibatches": 1}}}, "algorithm.surrogate"),
        ({"arms": {"a": {}, "b": {"algorithm.clip.high": 0.28}}}, "algorithm.clip.high"),
        ({"arms": {"a": NO_TERM, "b": {"algorithm.kl.beta": 0}}}, "algorithm.kl.term"),
        ({"arms": {"a": {}, "b": {"algorithm.mismatch.level": "sequence"}}}, "algorithm.mismatch.level"),
        ({"arms": {"a": {}, "b": {"algorithm.kl.enters": "before-baseline"}}}, "algorithm.kl.enters"),
        ({"arms": {"a": {}, "b": {"lora.alpha": 8}}, "grid": {"train.steps": [5, 6]}}, "lora.alpha"),
        ({"grid": {"algorithm.gate.negative": [1.0, 2.0]}, "overrides": {"train.epochs": 2}}, "algorithm.gate"),
    ],
)
def test_a_difference_without_effect_is_refused_by_name(dry_run, spec, named):
    with pytest.raises(InputError, match=f"(?s)no effect.*{named}.* does nothing"):
        dry_run(**spec)


@pytest.mark.parametrize(
    "spec",
    [
        {"arms": {"a": NO_TERM, "b": {"algorithm.name": "gspo"}, "c": {"algorithm.name": "sapo"}}},
        {"arms": {"a": {}, "b": {}, "c": {"algorithm.kl.term": "k3-as-loss"}}},
        {"arms": {"a": {}, "b": {"algorithm.clip.high": 0.28}}, "grid": {"train.minibatches": [1, 4]}},
        {"arms": {"a": {}, "b": {"algorithm.kl.term": "k1-in-reward"}}, "grid": {"algorithm.kl.beta": [0, 0.1]}},
        {"arms": {"a": {}, "b": {"learner.prefix_tree": False}}},  # it has an effect on the time
    ],
)
def test_any_other_is_allowed_and_so_are_arms_that_are_alike_on_purpose(dry_run, spec):
    assert dry_run(**spec)
