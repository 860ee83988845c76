from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, LlamaModel

from grpo.config.training import TrainSettings
from grpo.learner import policy
from grpo.learner.compat import attention_implementation
from grpo.learner.head import Head, tiled_logprobs
from grpo.learner.learner import Learner
from grpo.learner.models import Models, check_head, why_no_packing
from grpo.learner.optimizer import learning_rate
from grpo.learner.packing import build_pack
from grpo.types import TrainingGroup
from tests.support.learning import (
    exported,
    learn,
    learner_spec,
    make_learner,
    random_groups,
    record_gradients,
    trajectory,
)
from tests.support.tiny import make_model


def weights(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()])


def test_a_model_with_dropout_has_no_kl_at_step_one(tiny):
    learner = make_learner(tiny("gpt2", resid_pdrop=0.5, attn_pdrop=0.5))
    metrics = learn(learner, random_groups(0), 1)
    assert metrics["kl/mean"] == 0
    assert metrics["kl/sequence_k1"] == 0


def test_bfloat16_arithmetic_keeps_small_updates(tiny, tmp_path):
    make_model("llama").to(torch.bfloat16).save_pretrained(tmp_path)
    learner = make_learner(tmp_path, train={"learning_rate": 1e-6}, dtype="bfloat16")
    before = weights(learner.model)
    assert learn(learner, random_groups(0), 1)["kl/mean"] == 0
    after = weights(learner.model)
    assert (after != before).float().mean() > 0.9
    assert (after.bfloat16() != before.bfloat16()).float().mean() < 0.01  # what bfloat16 would have kept
    assert {value.dtype for state in learner.optimizer.state.values() for value in state.values()} == {torch.float32}
    assert {(t.ndim, t.dtype) for t in exported(learner).values()} == {(1, torch.float32), (2, torch.bfloat16)}
    learner.model.save_pretrained(tmp_path / "saved")
    assert torch.equal(weights(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), after)


class LogitWatch(TorchDispatchMode):
    """The most elements that logit-shaped tensors have held at one time."""

    def __init__(self, vocabulary, hidden):
        super().__init__()
        self.vocabulary, self.hidden, self.live, self.peak = vocabulary, hidden, {}, 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        shape = getattr(result, "shape", ())
        if len(shape) > 1 and shape[-1] == self.vocabulary and shape[-2] != self.hidden:
            reference = torch.multiprocessing.reductions.StorageWeakRef(result.untyped_storage())
            self.live = {ref: size for ref, size in self.live.items() if not ref.expired()}
            self.live[reference] = result.numel()
            self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize(
    ("algorithm", "chunks"), [({"entropy_bonus": 0.1}, 8), ({"kl": {"term": "exact"}, "entropy_bonus": 0.1}, 14)]
)
def test_logit_memory_is_bounded_by_a_chunk(tiny, algorithm, chunks):
    peaks = []
    for length in (20, 200):
        learner = make_learner(tiny(vocab_size=5000), algorithm, temperature=0.7, logit_chunk_tokens=8)
        group = TrainingGroup((trajectory([1], [5] * length), trajectory([1], [6] * length)), (0.0, 1.0))
        with LogitWatch(5000, 64) as watch:
            learn(learner, [group], 1)
        peaks.append(watch.peak)
    assert 8 * 5000 <= peaks[1] == peaks[0] <= chunks * 8 * 5000


@pytest.mark.parametrize("length", [20, 200])
def test_the_tiled_head_never_makes_more_logits_than_a_chunk(tiny, monkeypatch, length):
    learner, sizes, tiles = make_learner(tiny(vocab_size=5000), logit_chunk_tokens=8), [], Head.tiles

    def measured_tiles(*arguments):
        for weights, logits, *rest in tiles(*arguments):
            sizes.append(logits.numel())
            yield weights, logits, *rest

    monkeypatch.setattr(Head, "tiles", measured_tiles)
    with LogitWatch(5000, 64) as watch:
        learn(learner, [TrainingGroup((trajectory([1], [5] * length), trajectory([1], [6] * length)), (0.0, 1.0))], 1)
    assert watch.peak == 0
    assert 4 * 5000 < max(sizes) <= 8 * 5000


@pytest.mark.parametrize(
    ("term", "train", "budget", "passes"),
    [
        ("none", {}, 500, 1),
        ("k3-as-loss", {}, 15, 1),
        ("k1-in-reward", {}, 500, 1),
        ("k1-in-reward", {}, 1, 2),  # each group spans micro-batches
        ("exact", {}, 1, 1),  # its penalty enters after the scaling, so it needs no other sample's
        ("k3-as-loss", {"epochs": 3}, 500, 3),
    ],
)
def test_old_logprobs_cost_a_pass_only_when_the_first_update_cannot_supply_them(tiny, term, train, budget, passes):
    learner = make_learner(tiny(), {"name": "rloo", "kl": {"term": term}}, train, micro_batch_tokens=budget)
    read = []
    learner.model.get_input_embeddings().register_forward_hook(lambda _, args, __: read.append(args[0].numel()))
    metrics = learn(learner, random_groups(0), 1)
    assert sum(read) == passes * metrics["tokens/packed"]
    assert (learner.reference is None) == (term == "none") == ("kl/mean" not in metrics)


@pytest.mark.parametrize("term", ["k3-as-loss", "k1-in-reward"])
def test_a_reference_with_the_policys_weights_gets_no_pass_and_nothing_changes(tiny, monkeypatch, term):
    def run():
        algorithm = {"kl": {"term": term, "beta": 1.0}, "reference": {"refresh_every": 2}}
        learner = make_learner(tiny(), algorithm, {"learning_rate": 1e-2, "minibatches": 2, "epochs": 2})
        gradients, read_at, metrics = record_gradients(learner), set(), []
        learner.reference.policy.backbone.register_forward_hook(lambda *_: read_at.add(len(metrics) + 1))
        for step in range(1, 5):
            metrics.append(learn(learner, random_groups(step), step))
        return read_at, torch.cat(gradients), metrics

    read_at, gradients, metrics = run()
    monkeypatch.setattr(Models, "equals_policy", lambda *_: False)
    always, expected, expected_metrics = run()
    assert (read_at, always) == ({2, 4}, {1, 2, 3, 4})
    assert torch.equal(gradients, expected)
    assert metrics == expected_metrics


def test_by_default_a_long_group_goes_through_in_one_pass(tiny):
    learner, passes = Learner(replace(learner_spec(tiny(), {"kl": {"term": "none"}}), max_new_tokens=128)), []
    learner.model.get_input_embeddings().register_forward_hook(lambda _, args, __: passes.append(args[0].numel()))
    samples = tuple(trajectory([5] * 70, [token] * 128) for token in range(10, 18))
    learn(learner, [TrainingGroup(samples, tuple(range(8)))], 1)
    assert passes == [70 + 8 * 127]


def test_shared_tokens_are_computed_once_and_logits_only_for_choices(tiny, monkeypatch):
    learner = make_learner(tiny(), {"kl": {"term": "none"}})
    rows = {"body": [], "head": []}
    learner.model.model.norm.register_forward_hook(lambda _, args, __: rows["body"].append(args[0].shape[-2]))
    monkeypatch.setattr(
        policy, "tiled_logprobs", lambda *args: rows["head"].append(len(args[1])) or tiled_logprobs(*args)
    )
    prompt = list(range(5, 15))
    samples = (trajectory(prompt, [20, 21, 22]), trajectory(prompt, [20, 21, 23]), trajectory(prompt, [24, 2]))
    metrics = learn(learner, [TrainingGroup(samples, (1.0, 0.0, 0.0))], 1)
    assert rows == {"body": [10 + 3], "head": [4]}
    assert (metrics["tokens/packed"], metrics["tokens/unpacked"]) == (13, 12 + 12 + 11)


def test_the_gradient_is_clipped_and_its_norm_reported_before_that(tiny):
    learner = make_learner(tiny(), train={"max_grad_norm": 0.01})
    seen = record_gradients(learner)
    assert learn(learner, random_groups(0), 1)["grad_norm"] > 1
    assert seen[0].norm() == pytest.approx(0.01, rel=1e-3)


def test_the_epochs_stop_before_the_update_that_is_past_the_old_kl_limit(tiny):
    def run(epochs, limit):
        learner = make_learner(tiny(), {"old_kl": {"limit": limit}}, {"epochs": epochs, "learning_rate": 1e-4})
        return learn(learner, random_groups(0), 1), weights(learner.model)

    limit = run(3, None)[0]["old_kl/max"] * 1.01  # just above what the third update meets
    metrics, stopped = run(10, limit)
    assert metrics["updates"] == 3
    assert metrics["old_kl/max"] > limit
    assert torch.equal(stopped, run(3, None)[1])


@pytest.mark.parametrize(("every", "mix"), [(2, 1.0), (1, 0.25)])
def test_the_reference_is_refreshed(tiny, every, mix):
    learner = make_learner(tiny(), {"reference": {"refresh_every": every, "mix": mix}}, {"learning_rate": 1e-3})
    expected = weights(learner.model)
    for step in range(1, 6):
        kl = learn(learner, random_groups(step), step)["kl/mean"]
        assert (kl == 0) == (step == 1 or (mix == 1 and step % 2 == 1))
        if step % every == 0:
            expected = (1 - mix) * expected + mix * weights(learner.model)
        torch.testing.assert_close(weights(learner.reference.policy.model), expected)


@pytest.mark.parametrize("term", ["k3-as-loss", "k1-in-reward"])
def test_a_scheduled_beta_reaches_the_gradient(tiny, term):
    seen = []
    for kl in ({"beta": 0.1, "schedule": "linear", "final_beta": 0.9}, {"beta": 0.5}):
        learner = make_learner(tiny(), {"kl": {"term": term, **kl}}, {"steps": 3, "learning_rate": 0.0})
        learner.perturb(0.1)
        seen.append(record_gradients(learner))
        assert [learn(learner, random_groups(0), step)["kl/beta"] for step in (1, 2)] == pytest.approx(
            [kl["beta"], 0.5]
        )
    assert not torch.allclose(seen[0][0], seen[1][0], atol=1e-4)
    torch.testing.assert_close(seen[0][1], seen[1][1])


def test_a_fully_unscored_batch_leaves_the_weights_alone(tiny):
    learner = make_learner(tiny(), train={"learning_rate": 1e-3})
    learn(learner, random_groups(0), 1)
    before = weights(learner.model)
    metrics = learn(learner, [TrainingGroup(group.trajectories, (None,) * 4) for group in random_groups(1)], 2)
    assert (metrics["loss"], metrics["grad_norm"]) == (0, 0)
    assert torch.equal(weights(learner.model), before)


def test_a_gradient_that_is_not_finite_is_never_applied(tiny):
    learner = make_learner(tiny(), {"scale": "none"})
    before = weights(learner.model)
    metrics = learn(learner, [TrainingGroup(random_groups(0)[0].trajectories, (1e300, 0, 0, 0))], 1)
    assert (metrics["skipped"], metrics["updates"]) == (1, 0)
    assert torch.equal(weights(learner.model), before)
    untouched = make_learner(tiny(), {"scale": "none"})
    assert learn(learner, random_groups(1), 2) == learn(untouched, random_groups(1), 2)
    assert torch.equal(weights(learner.model), weights(untouched.model))


@pytest.mark.parametrize(
    ("settings", "rates"),
    [
        ({}, [1, 1, 1, 1]),
        ({"schedule": "linear"}, [1, 0.75, 0.5, 0.25]),
        ({"schedule": "linear", "warmup_steps": 2}, [0.5, 1, 1, 0.5]),
        ({"schedule": "cosine", "final_rate_fraction": 0.2}, [1, 0.8828, 0.6, 0.3172]),
        ({"warmup_steps": 4}, [0.25, 0.5, 0.75, 1]),
    ],
)
def test_schedules_by_hand(settings, rates):
    train = TrainSettings(steps=4, learning_rate=1.0, **settings)
    assert [learning_rate(train, step) for step in range(1, 5)] == pytest.approx(rates, abs=1e-4)


def test_the_schedule_reaches_the_optimiser(tiny):
    learner = make_learner(tiny(), train={"learning_rate": 1e-2, "warmup_steps": 10})
    before = weights(learner.model)
    learn(learner, random_groups(0), 1)
    assert (weights(learner.model) - before).abs().max() == pytest.approx(1e-3, rel=1e-2)  # Adam's first step


def test_a_perturbation_changes_every_tensor_and_is_undone_to_the_bit(tiny):
    learner = make_learner(tiny("gpt2"))
    before = {name: tensor.clone() for name, tensor in learner.model.named_parameters()}
    learner.perturb(0.05)
    learner.perturb(0.5)
    assert all((before[name].bfloat16() != t.bfloat16()).all() for name, t in learner.model.named_parameters())
    learner.restore()
    assert all(torch.equal(before[name], tensor) for name, tensor in learner.model.named_parameters())


@pytest.mark.parametrize(
    ("architecture", "reason"), [("mistral", "sliding window of 4"), ("mamba", "recurrent"), ("bloom", "attention")]
)
def test_models_that_a_tree_would_get_wrong_take_the_plain_path(tiny, architecture, reason):
    learner = make_learner(tiny(architecture))
    assert reason in learner.models.no_packing_reason
    metrics = learn(learner, random_groups(0), 1)
    assert metrics["tokens/packed"] == metrics["tokens/unpacked"]


def test_a_tree_really_is_wrong_for_a_sliding_window(tiny):
    policy = make_learner(tiny("mistral")).policy
    pair = [trajectory(range(5, 15), [20]), trajectory(range(5, 15), [21])]
    together, alone = (policy.forward(build_pack(pair, members), 1).logprobs[0] for members in ([0, 1], [0]))
    assert (together - alone).abs() > 0.01


def test_an_attention_that_ignores_the_mask_is_found_by_trying_it():
    model = make_model("llama")
    assert why_no_packing(model, 32) is None
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
    )
    assert "does not follow the mask" in why_no_packing(model, 32)


def test_a_model_that_cannot_take_sparse_attention_keeps_its_dense_tree(tiny, monkeypatch):
    forward = LlamaModel.forward
    monkeypatch.setattr(LlamaModel, "forward", lambda *args, path_keys=None, **rest: forward(*args, **rest))
    learner = Learner(learner_spec(tiny("llama")))
    assert (learner.models.no_packing_reason, attention_implementation(learner.model)) == (None, "sdpa")


def test_a_model_with_an_unknown_change_to_its_logits_is_refused():
    model = make_model("llama")
    check_head(model)
    model.register_forward_hook(lambda _, __, output: type(output)(logits=output.logits * 2))
    with pytest.raises(ValueError, match="changes its logits"):
        check_head(model)
