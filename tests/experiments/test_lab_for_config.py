"""`grpo kl-lab --config`, against a naive enumeration of ordered groups, hand calculations and a sampled run."""

import itertools
import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml
from typer.testing import CliRunner

from grpo.cli import app
from grpo.config.algorithm import AlgorithmSettings
from grpo.experiments.kl_lab import fixed_point
from grpo.experiments.kl_lab.convergence import Language, Responses
from grpo.experiments.kl_lab.enumeration import Enumeration, why_not_enumerable
from grpo.experiments.kl_lab.groups import Sampler
from tests.support import naive
from tests.support.runs import SHARED_DATA

COIN = {"vocabulary_size": 2, "response_length": 1, "smoothing": 1, "prompts": [{"target": 1, "counts": {"": [2, 0]}}]}
PLUGINS = """
def leave_one_out(rewards):
    return rewards - (rewards.sum() - rewards) / (len(rewards) - 1)

def reinforce(policy, advantages):
    return -advantages * policy

def k1(policy, reference):
    return policy - reference

def by_entropy(policy, advantages, entropy):
    return -advantages * policy * entropy

def broken(rewards):
    return rewards / rewards.std()
"""
PREFIXES = [(), (0,), (1,), (0, 0), (0, 1), (1, 0), (1, 1)]
RESPONSES = [(0,), (1, 0), (1, 1, 0), (1, 1, 1)]  # 0 is the stop token
TARGETS = [1, 0]
WEIGHTS, LOGITS = torch.rand(2, 2, 7, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(1)) + 0.2
LANGUAGE = Language.from_weights(WEIGHTS, 3, TARGETS, stop_token=0)


@pytest.fixture(autouse=True)
def in_tmp_path_with_threads_restored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(PLUGINS)
    (tmp_path / "coin.json").write_text(json.dumps(COIN))
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def lab(tmp_path, monkeypatch):
    def run(config, *more, language="coin.json", status=0):
        if language == "coin.json":  # one number is soon found
            monkeypatch.setattr(fixed_point, "ENUMERATED_STEPS", 60)
        if isinstance(config, dict):
            (tmp_path / "my.yaml").write_text(yaml.safe_dump(config))
        arguments = ["--config", config if isinstance(config, str) else "my.yaml", *more]
        arguments += ["--language", str(language)] if language else []
        done = CliRunner().invoke(app, ["kl-lab", *arguments], catch_exceptions=False)
        assert done.exit_code == status, done.stderr
        return json.loads(done.stdout) if "--json" in more else done

    return run


def enumerated_gradient(settings, size, batch_groups=1):
    """Lists every ordered batch, and calls nothing of the trainer's or the lab's."""
    logits = LOGITS.clone().requires_grad_()
    policy, reference = logits.log_softmax(-1), WEIGHTS.log().log_softmax(-1)

    def sample(prompt, response):
        at = [PREFIXES.index(response[:t]) for t in range(len(response))]
        ours, theirs, picks = policy[prompt, at], reference[prompt, at], (range(len(at)), response)
        exact = (ours.exp() * (ours - theirs)).sum(-1)
        logprobs = {"new": ours[picks], "old": ours[picks].detach(), "reference": theirs[picks]}
        logprobs["sampler"] = logprobs["old"]
        others = {"entropy": -(ours.exp() * ours).sum(-1), "exact": exact, "old_exact": exact.detach()}
        greedy = ()
        while greedy not in RESPONSES:
            greedy += (int(policy[prompt, PREFIXES.index(greedy)].argmax()),)
        reward, greedy_reward = (float(sum(each) % 2 == TARGETS[prompt]) for each in (response, greedy))
        return logprobs | others | {"reward": reward, "greedy_reward": greedy_reward}

    known = [[sample(prompt, response) for response in RESPONSES] for prompt in range(2)]
    groups = [group for options in known for group in itertools.product(options, repeat=size)]
    chances = [math.prod(float(each["old"].sum().exp()) for each in group) / 2 for group in groups]
    if settings.dynamic_sampling.enabled:
        equal, first = [len({each["reward"] for each in group}) == 1 for group in groups], chances
        for _ in range(settings.dynamic_sampling.max_retries):
            again = sum(itertools.compress(chances, equal))
            chances = [kept * (not same) + again * new for kept, same, new in zip(chances, equal, first, strict=True)]
    total = 0
    for numbers in itertools.product(range(len(groups)), repeat=batch_groups):
        batch = [[SimpleNamespace(**each) for each in groups[number]] for number in numbers]
        naive.add_advantages(settings, batch, [group[0].greedy_reward for group in batch])
        for group in batch if settings.advantage else ():
            rewards = torch.tensor([each.reward - naive.penalty(settings.kl, each, 0) for each in group])
            gains = settings.advantage.function(rewards, torch.tensor([len(each.new) for each in group]))
            for each, gain in zip(group, gains, strict=True):
                each.advantages = gain.expand(len(each.new))
        for each in itertools.chain(*batch):
            if settings.surrogate == AlgorithmSettings(surrogate=gentle).surrogate:
                each.advantages = torch.where(each.advantages < 0, each.advantages / 4, each.advantages)
            divisor = len(each.new) if settings.aggregation == "sample-mean" else 3
            total += math.prod(chances[n] for n in numbers) * naive.sample_loss(settings, each) / divisor
    return torch.autograd.grad(total / (size * batch_groups), logits)[0]


def gentle(policy, advantages):
    return -torch.where(advantages < 0, advantages / 4, advantages) * policy


def above_median(rewards, lengths):
    return rewards - rewards.median()


def shrunk_baseline(rewards, lengths):
    return 2 * rewards - 0.7 * rewards.mean() + 0.3


def against_the_first(rewards, lengths):
    return rewards - rewards[0].square() * rewards[-1]


def per_token(rewards, lengths):
    return (rewards - rewards.mean()) / lengths


DYNAMIC = {"dynamic_sampling": {"enabled": True, "max_retries": 2}}
IN_REWARD = {"term": "k1-in-reward", "beta": 0.6, "enters": "before-baseline"}


@pytest.mark.parametrize(
    ("given", "why_sampled"),
    [
        ({"kl": {"beta": 0.6}, "entropy_bonus": 0.2}, None),
        ({"name": "rloo", "kl": IN_REWARD}, None),
        ({"scale": "none", "kl": IN_REWARD | {"level": "token"}}, None),
        ({"kl": {"term": "exact", "beta": 0.6}, **DYNAMIC}, None),
        ({"advantage": above_median, "surrogate": gentle}, None),
        ({"advantage": shrunk_baseline, "kl": IN_REWARD}, None),
        ({"kl": IN_REWARD}, "not linear"),
        ({"name": "remax", "aggregation": "sample-mean", "kl": IN_REWARD}, None),
        *(
            pytest.param({"name": name, "aggregation": "constant", "pass_k": 2}, None, marks=pytest.mark.slow)
            for name in ("sapo", "dppo", "gdpo", "maxrl", "pass_at_k", "reinforce_plus_plus_baseline")
        ),
        pytest.param({"scale": "batch", "kl": {"beta": 0.6}}, None, marks=pytest.mark.slow),
        pytest.param({"scale": "batch", "kl": IN_REWARD}, "not linear", marks=pytest.mark.slow),
        ({"name": "rloo", "kl": IN_REWARD, **DYNAMIC}, "dynamic sampling"),
        ({"name": "rloo", "kl": IN_REWARD, "surrogate": gentle}, "surrogate"),
        pytest.param({"advantage": against_the_first}, "order or the lengths", marks=pytest.mark.slow),
        ({"advantage": per_token}, "order or the lengths"),
    ],
)
def test_the_expected_gradient_is_that_of_every_ordered_group(given, why_sampled):
    settings = AlgorithmSettings(**given)
    size, batch_groups = (2, 2) if settings.scale == "batch" or settings.whiten else (3, 1)
    torch.manual_seed(0)
    sampler, expected = (
        Sampler(LANGUAGE, settings, size, batch_groups),
        enumerated_gradient(settings, size, batch_groups),
    )

    def error(source, repeats=1):
        found = sum(fixed_point.expected_gradient(sampler, source.expected_batch, LOGITS) for _ in range(repeats))
        return (found / repeats - expected).norm() / expected.norm()

    if why_sampled:
        assert why_sampled in why_not_enumerable(sampler)
        assert error(sampler, math.ceil(6000 / (sampler.batches * sampler.batch_groups * size))) < 0.1
        return
    assert why_not_enumerable(sampler) is None
    enumeration = Enumeration(sampler)
    assert sampler.needs_batch == (batch_groups > 1)
    if sampler.needs_batch:
        enumeration.sample_the_rest(Responses(LANGUAGE, settings, LOGITS.log_softmax(-1)), 300)
    assert error(enumeration) < (0.03 if sampler.needs_batch else 1e-6)


@pytest.mark.parametrize("size", [8, 64])
def test_grpo_on_a_coin_by_hand(lab, size):
    """With m heads, a group's advantages sum to m (k − m) / k over its deviation. The reference has heads at 1/4."""

    def update(p):
        chances = {m: math.comb(size, m) * p**m * (1 - p) ** (size - m) for m in range(1, size)}
        return sum(c * math.sqrt(m * (size - m) * (size - 1) / size) for m, c in chances.items()) / size - (p - 0.25)

    heads = min((n / 2000 for n in range(500, 2000)), key=lambda p: abs(update(p)))
    found = lab({"rollout": {"group_size": size}}, "algorithm.kl.beta=1", "--json")
    assert (found["exact"], found["converged"]) == (True, True)
    assert found["reward"] == pytest.approx(heads, abs=5e-4)
    best = math.e / (3 + math.e)
    miss = heads * math.log(heads / best) + (1 - heads) * math.log((1 - heads) / (1 - best))
    assert (found["kl_to_optimum"], found["optimum"]["reward"]) == pytest.approx((miss, best), abs=1e-3)
    assert found["nearest_optimum"]["beta"] == pytest.approx(1 / math.log(3 * heads / (1 - heads)), rel=0.02)


OWN = {
    "advantage": "mine.py:leave_one_out",
    "surrogate": "mine.py:reinforce",
    "kl": {"term": "mine.py:k1", "place": "reward"},
}


def test_plugins_reach_the_optimum_of_a_schedules_last_beta(lab):
    done = lab({"algorithm": OWN | {"kl": OWN["kl"] | {"schedule": "linear", "final_beta": 9}}}, "--beta", "1")
    assert "Language: coin.json" in done.stdout
    assert "exact, over every group of 8" in done.stdout
    assert f"this objective           {math.e / (3 + math.e):.3f}" in done.stdout
    assert done.stdout.endswith("It converges to π*.\n")


def test_a_surrogate_gets_the_entropy(lab):
    """With the chance p of heads, the update is zero where entropy(p) = β · (logit(p) − logit(¼))."""

    def update(p):
        return -p * math.log(p) - (1 - p) * math.log(1 - p) - math.log(3 * p / (1 - p))

    heads = min((n / 2000 for n in range(1, 2000)), key=lambda p: abs(update(p)))
    algorithm = {"name": "rloo", "surrogate": "mine.py:by_entropy", "kl": {"term": "k2-as-loss", "beta": 1}}
    assert lab({"algorithm": algorithm}, "--json")["reward"] == pytest.approx(heads, abs=5e-4)


def test_it_says_when_there_is_no_one_end_and_what_it_leaves_out(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(fixed_point, "ENUMERATED_STEPS", 60)
    prompts = [{"target": 1, "counts": {"": [9, 1], "0": [3, 1], "1": [1, 1]}}]
    (tmp_path / "two.json").write_text(json.dumps(COIN | {"response_length": 2, "prompts": prompts}))
    changes = ["algorithm.name=dapo", "train.epochs=2", "rewards.0.weight=2"]
    done = lab("quickstart", *changes, "--beta", "0", language="two.json")
    assert "It did not converge" in done.stdout
    assert "π* at" not in done.stdout
    left_out = ("aggregation=token-mean", "train.epochs", "overlong", "a reward's weight")
    assert [name for name in left_out if name not in done.stderr] == []


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["algorithm.advantage=mine.py:broken"], "NaN"),
        (["algorithm.scal=none"], "algorithm.scale"),
        (["teacher.name=other"], "no teacher"),
        (["--out", "lab.png"], "no picture"),
        (["--beta", "-1"], "algorithm.kl.beta"),
    ],
)
def test_bad_input_exits_with_2(lab, more, message):
    assert message in lab({"algorithm": {}}, *more, status=2).stderr


def test_an_override_needs_a_config():
    done = CliRunner().invoke(app, ["kl-lab", "algorithm.name=rloo"])
    assert (done.exit_code, "needs a config" in done.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the toy language is not beside the checkout")
@pytest.mark.parametrize("algorithm", [{"name": "rloo"}, OWN])
def test_the_toy_language_matches_its_independent_table(lab, algorithm):
    found = lab({"algorithm": algorithm}, "--beta", "0.5", "--json", language=SHARED_DATA / "toy_language.json")
    assert [f"{found[key]:.3f}" for key in ("reward", "kl_to_reference", "kl_to_optimum")] == [
        "0.636",
        "0.289",
        "0.000",
    ]


def sampled_grpo(language, beta, scale, steps=3000, groups=64, size=8):
    """Plain GRPO in numpy, with its gradient written out. Returns the mean of the logits in the last third."""
    random, reference, prompts = np.random.default_rng(0), language.reference.numpy(), len(language.reference)
    logits, squares, mean = reference.copy(), 0, 0
    targets = language.tokens.sum(-1)[language.rewards.argmax(-1)].numpy() % 4
    for step in range(1, steps + 1):
        policy = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)
        prompt, prefix, path = random.integers(prompts, size=groups).repeat(size), np.zeros(groups * size, int), []
        for _ in range(4):
            token = (random.random((len(prompt), 1)) > policy[prompt, prefix].cumsum(-1)[:, :-1]).sum(-1)
            path.append((prefix, token))
            prefix = 4 * prefix + token + 1
        rewards = (sum(token for _, token in path) % 4 == targets[prompt]).reshape(groups, size).astype(float)
        peers = rewards if scale == "group" else rewards.reshape(groups // 8, -1).repeat(8, 0)
        gains = (rewards - rewards.mean(1, keepdims=True)) / (peers.std(1, ddof=1, keepdims=True) + 1e-6)
        gradient = np.zeros_like(logits)
        for prefix, token in path:
            u = np.exp(reference[prompt, prefix, token]) / policy[prompt, prefix, token]
            weight = gains.flatten() + beta * (u - 1)
            np.add.at(gradient, (prompt, prefix), weight[:, None] * (np.eye(4)[token] - policy[prompt, prefix]))
        squares = squares + (gradient**2 - squares) / step
        logits += 0.03 * (1 - step / steps) * gradient / (np.sqrt(squares) + 1e-3)
        mean += logits * (step > 2 * steps // 3) / (steps // 3)
    return language.token_logprobs(torch.tensor(mean).log_softmax(-1)).sum(-1)


@pytest.mark.slow
@pytest.mark.parametrize("scale", ["group", "batch"])
def test_a_sampled_run_of_grpo_ends_where_the_lab_says(lab, scale):
    found, language = (
        lab({"algorithm": {"scale": scale}}, "--beta", "0.5", "--json", language=None),
        Language.built_in(),
    )
    policy, reference = sampled_grpo(language, 0.5, scale, 15_000), language.token_logprobs(language.reference).sum(-1)
    reward = float((policy.exp() * language.rewards).sum(-1).mean())
    drift = float((policy.exp() * (policy - reference)).sum(-1).mean())
    print(f"sampled: {reward:.3f} {drift:.3f}; the lab: {found['reward']:.3f} {found['kl_to_reference']:.3f}")
    assert found["converged"]
    assert (reward, drift) == pytest.approx((found["reward"], found["kl_to_reference"]), rel=0.02)
