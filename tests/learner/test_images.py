"""The learner on images, against a plain forward pass of each sample with transformers' own processor."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoModelForImageTextToText

from grpo.data.image_tokens import ImageTokens
from grpo.data.pictures import Picture
from grpo.learner.packing import MIN_SHARED_PREFIX
from grpo.learner.vision import Vision
from grpo.types import TrainingGroup, Trajectory, Turn
from rollout_workers.image_files import as_png
from rollout_workers.types import Sample, VisionSpec
from rollout_workers.vision import Processor
from tests.support.learning import MAX_NEW_TOKENS, build_learner, learn, learner_spec, record_gradients
from tests.support.ranks import TRAIN, RankProcesses, compare
from tests.support.seeing import FAMILIES, PLACEHOLDER, noise, plain_inputs, plain_logprobs

pytestmark = pytest.mark.quick

# One question about two pictures of one size, a picture under two questions, two pictures in a row, and none.
ROWS = [
    ("what is it?", [noise(1)]),
    ("what is it?", [noise(2)]),
    ("and its colour?", [noise(2)]),
    ("what is it?", [noise(1), noise(3, (112, 84))]),
    ("what is it?", [noise(1), noise(4, (112, 84))]),
    ("what is it?", []),
]
DISTINCT = 4
REWARDS = (1.0, 0.0, 0.25)
PLAIN = {"baseline": "leave-one-out", "scale": "none", "aggregation": "constant", "kl": {"term": "none"}}
WITH_KL = {"kl": {"term": "k3-as-loss", "beta": 0.5}}


def spec_for(folder, family, trained="none", algorithm=PLAIN, train=None, **settings):
    banned = (PLACEHOLDER, PLACEHOLDER + 1) if "qwen" in family else (PLACEHOLDER,)
    vision = VisionSpec(str(folder), family, {}, PLACEHOLDER, banned, trained)
    spec = learner_spec(folder, algorithm, {"max_grad_norm": None} | (train or {}), **settings)
    return replace(spec, vision=vision, max_length=128)


def make_groups(spec, rows=ROWS):
    """And each one's plain inputs."""
    tokens, rng, groups, inputs = ImageTokens(Processor(spec.vision)), random.Random(0), [], []
    for question, images in rows:
        inputs.append(plain_inputs(spec.model, question, images))
        ids = inputs[-1]["input_ids"][0].numpy().astype(np.int32)
        placed = tokens.place(ids, [Picture.of(as_png(image)) for image in images], "a row")
        completions = (rng.choices([5, 6, 7], k=rng.randint(2, MAX_NEW_TOKENS)) for _ in REWARDS)
        samples = (Sample(each, np.zeros(len(each)), "stop", 0) for each in completions)
        groups.append(TrainingGroup(tuple(Trajectory.from_sample(ids, each, placed) for each in samples), REWARDS))
    return groups, inputs


def assert_like_plain_passes(spec):
    learner, (groups, inputs) = build_learner(spec), make_groups(spec)
    model, loss = AutoModelForImageTextToText.from_pretrained(spec.model), 0
    found = iter(learner.logprobs([each for group in groups for each in group.trajectories]))
    for group, given in zip(groups, inputs, strict=True):
        for trajectory, reward in zip(group.trajectories, REWARDS, strict=True):
            plain = plain_logprobs(model, given, trajectory.rest.tolist())
            assert next(found) == pytest.approx(plain.tolist(), abs=2e-5)
            loss -= (reward - (sum(REWARDS) - reward) / 2) * plain.sum() / (len(groups) * 3 * MAX_NEW_TOKENS)
    loss.backward()
    gradients = record_gradients(learner)
    learn(learner, groups, 1)
    trained = [name for name, parameter in learner.model.named_parameters() if parameter.requires_grad]
    expected = torch.cat([model.get_parameter(name).grad.flatten() for name in trained])
    assert (gradients[0] - expected).norm() < 1e-4 * expected.norm()
    return trained


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("trained", "settings"),
    [("none", {}), ("projector", {"micro_batch_tokens": 60}), ("all", {}), ("all", {"prefix_tree": False})],
)
def test_logprobs_and_gradient_are_those_of_plain_passes(seeing, family, trained, settings):
    names = assert_like_plain_passes(spec_for(seeing(family), family, trained, **settings))
    others = [name for name in names if not any(part in name for part in ("text_model", "language_model", "lm_head"))]
    assert bool(others) == (trained != "none")
    assert any("patch_embed" in name for name in others) == (trained == "all")


def test_gemma_with_a_window_that_is_shorter_than_the_prompt(seeing):
    assert_like_plain_passes(spec_for(seeing("gemma3", window=16), "gemma3", "all"))


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_a_shared_opening_has_a_pass_of_its_own_up_to_the_first_image(seeing, family, monkeypatch):
    monkeypatch.setitem(MIN_SHARED_PREFIX, "cpu", 2)
    assert_like_plain_passes(spec_for(seeing(family), family, "all", micro_batch_tokens=60))


@pytest.fixture
def tower_passes(monkeypatch):
    digests, states = [], Vision._states
    monkeypatch.setattr(Vision, "_states", lambda self, image: digests.append(image.digest) or states(self, image))
    return digests


@pytest.mark.parametrize("trained", ["none", "projector"])
def test_a_frozen_tower_reads_each_image_once_for_policy_and_reference(seeing, trained, tower_passes):
    train = {"epochs": 2, "minibatches": 2, "learning_rate": 1e-2}
    spec = spec_for(seeing("qwen3_vl"), "qwen3_vl", trained, WITH_KL, train, micro_batch_tokens=30)
    learner, (groups, inputs) = build_learner(spec), make_groups(spec)
    learn(learner, groups, 1)
    assert learn(learner, groups, 2)["kl/mean"] > 1e-3
    assert len(tower_passes) == len(set(tower_passes)) == DISTINCT
    shared = set(learner.model.parameters()) & set(learner.reference.policy.model.parameters())
    assert shared == {parameter for parameter in learner.model.parameters() if not parameter.requires_grad}
    # What is kept must be the reference's own too, though the policy's projector has moved.
    learner.policy, first = learner.reference.policy, groups[3].trajectories[0]
    plain = plain_logprobs(AutoModelForImageTextToText.from_pretrained(spec.model), inputs[3], first.rest.tolist())
    assert learner.logprobs([first])[0] == pytest.approx(plain.tolist(), abs=2e-5)


def test_features_from_the_engine_spare_the_tower(seeing, tower_passes):
    spec = spec_for(seeing("idefics3"), "idefics3", algorithm=WITH_KL)
    learner, (groups, inputs) = build_learner(spec), make_groups(spec, ROWS[:1])
    model, first = AutoModelForImageTextToText.from_pretrained(spec.model), groups[0].trajectories[0]
    with torch.no_grad():
        features = model.get_image_features(inputs[0]["pixel_values"]).pooler_output.flatten(0, 1).numpy()
    sample = Sample(first.rest, first.sampler_logprobs, "stop", 0, features=(features,))
    (found,) = learner.logprobs([Trajectory.from_turns([Turn(first.prefix, sample, first.images)])])
    assert found == pytest.approx(plain_logprobs(model, inputs[0], first.rest.tolist()).tolist(), abs=2e-5)
    assert not tower_passes


@pytest.mark.parametrize(("family", "trained"), [("qwen3_vl", "all"), ("idefics3", "projector"), ("gemma3", "none")])
def test_ranks_learn_the_same_though_only_some_have_an_image(seeing, family, trained):
    spec = spec_for(seeing(family), family, trained, WITH_KL, TRAIN, micro_batch_tokens=50)
    with RankProcesses(2) as ranks:
        compare(ranks, 2, spec, [make_groups(spec, rows)[0] for rows in (ROWS, [ROWS[0], ROWS[-1]])])
