import typing

import pytest

from grpo.config.algorithm import AlgorithmSettings, KLSettings
from grpo.config.presets import PRESETS
from grpo.objective.kl import next_beta
from grpo.objective.notices import notices

pytestmark = pytest.mark.quick

# baseline, scale, surrogate, aggregation, clip bounds, KL term, dynamic sampling, overlong penalty
PAPERS = {
    "grpo": ("group-mean", "group", "token-ratio", "sample-mean", (0.8, 1.2), "k3-as-loss", False, 0),
    "rloo": ("leave-one-out", "none", "reinforce", "constant", (0.8, 1.2), "k1-in-reward", False, 0),
    "dr_grpo": ("group-mean", "none", "token-ratio", "constant", (0.8, 1.2), "none", False, 0),
    "dapo": ("group-mean", "group", "token-ratio", "token-mean", (0.8, 1.28), "none", True, 0.5),
    "gspo": ("group-mean", "group", "sequence-ratio", "sample-mean", (0.9997, 1.0004), "none", False, 0),
    "cispo": ("group-mean", "group", "clipped-weight", "token-mean", (0, 5), "none", True, 0.5),
    "sapo": ("group-mean", "group", "soft-gate", "sample-mean", (0.8, 1.2), "none", False, 0),
    "dppo": ("group-mean", "none", "probability-mask", "constant", (0.85, 1.15), "none", False, 0),
    "gdpo": ("group-mean", "group", "token-ratio", "sample-mean", (0.8, 1.2), "none", False, 0),
    "maxrl": ("group-mean", "mean", "token-ratio", "token-mean", (0.8, 1.2), "none", False, 0),
    "pass_at_k": ("pass-at-k", "pass-at-k", "token-ratio", "token-mean", (0.8, 1.28), "none", False, 0),
    "remax": ("greedy", "none", "reinforce", "constant", (0.8, 1.2), "k1-in-reward", False, 0),
    "reinforce_plus_plus_baseline": (
        "group-mean",
        "none",
        "token-ratio",
        "token-mean",
        (0.8, 1.2),
        "k2-as-loss",
        False,
        0,
    ),
}


@pytest.mark.parametrize("name", typing.get_args(AlgorithmSettings.model_fields["name"].annotation))
def test_a_preset_is_its_papers_algorithm(name):
    s = AlgorithmSettings(name=name)
    bounds = pytest.approx((1 - s.clip.low, 1 + s.clip.high))
    found = (s.baseline, s.scale, s.surrogate, s.aggregation, bounds, s.kl.term, s.dynamic_sampling.enabled)
    assert (*found, s.overlong.penalty) == PAPERS[name]
    assert name in PRESETS


def test_an_explicit_setting_overrides_the_preset_even_with_the_default_value():
    s = AlgorithmSettings(
        name="dapo", clip={"low": 0.1}, kl={"term": "k3-as-loss"}, dynamic_sampling={"enabled": False}
    )
    assert (s.clip.low, s.clip.high, s.kl.term, s.dynamic_sampling.enabled) == (0.1, 0.28, "k3-as-loss", False)


@pytest.mark.parametrize(
    ("settings", "measured", "betas"),
    [
        ({}, [9] * 3, [1, 1, 1]),
        ({"schedule": "linear", "final_beta": 0.4}, [9] * 3, [0.8, 0.6, 0.4]),
        ({"schedule": "cosine", "final_beta": 5.0}, [9] * 3, [2, 4, 5]),
        ({"schedule": "adaptive", "target": 1.0, "adapt_rate": 0.5}, [9, 1.1, 0], [1.1, 1.155, 1.0395]),
    ],
)
def test_beta_by_hand(settings, measured, betas):
    found = [1.0]
    for step, kl in enumerate(measured, start=1):
        found.append(next_beta(KLSettings(beta=1.0, **settings), found[-1], kl, step, 4))
    assert found[1:] == pytest.approx(betas)


@pytest.mark.parametrize(
    ("settings", "updates", "words"),
    [
        ({}, 1, None),
        ({"kl": {"term": "none"}}, 1, None),
        ({"kl": {"term": "exact"}, "scale": "group"}, 1, None),
        ({"kl": {"term": "k2-as-loss", "level": "sequence"}}, 1, None),
        ({"kl": {"term": "k3-as-loss", "level": "sequence", "importance_weighted": True}}, 1, None),
        ({"kl": {"term": "k1-as-loss"}}, 1, "gradient of zero"),
        ({"kl": {"term": "k3-as-loss"}}, 1, "forward KL"),
        ({"kl": {"term": "k3-in-reward"}}, 1, "no divergence"),
        ({"kl": {"term": "exact-as-loss"}}, 1, "later ones"),
        ({"kl": {"term": "exact", "enters": "before-baseline"}, "baseline": "group-mean"}, 1, "exact is biased"),
        ({"kl": {"importance_weighted": True}}, 1, "does nothing"),
        ({"kl": {"term": "none"}, "reference": {"refresh_every": 5}}, 1, "without a reference"),
        ({"scale": "group", "kl": {"enters": "before-baseline"}}, 1, "whatever beta is"),
        ({"scale": "group"}, 1, None),
        ({"old_kl": {"limit": 0.1}}, 1, "one update"),
        ({"scale": "batch", "kl": {"enters": "before-baseline"}}, 1, "whatever beta is"),
        ({"aggregation": "sample-mean"}, 1, "by their length"),
        ({"kl": {"term": "none", "beta": 0.1}}, 1, "without a term"),
        ({"clip": {"high": 0.3}}, 1, "algorithm.clip does nothing"),
        ({"gate": {"negative": 2.0}}, 1, "algorithm.gate does nothing"),
        ({"baseline": "greedy", "scale": "group", "kl": {"term": "none"}}, 1, "blows the advantages up"),
        ({"pass_k": 2}, 1, "algorithm.pass_k does nothing"),
        ({"kl": {"term": "k2-as-loss", "level": "sequence"}, "surrogate": "token-ratio"}, 2, "first update"),
        ({}, 2, "reinforce is biased"),
    ],
)
def test_a_choice_that_does_nothing_or_is_biased_gets_one_line(settings, updates, words):
    given = notices(AlgorithmSettings(name="rloo", **settings), updates)
    assert [words in line and "\n" not in line for line in given] == ([True] if words else [])


@pytest.mark.parametrize("name", PRESETS)
def test_no_preset_warns_about_itself(name):
    assert notices(AlgorithmSettings(name=name), updates=1) == []
