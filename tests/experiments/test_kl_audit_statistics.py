"""The audit's figures and advice on the toy language, against enumeration."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from grpo.experiments.kl_audit.findings import Audit, Measurement
from grpo.experiments.kl_audit.statistics import product, ratio
from grpo.experiments.kl_audit.terms import K3_OF_SEQUENCE, TABLE, UNBIASED
from grpo.experiments.kl_audit.text import advice, name, report
from grpo.experiments.kl_lab.convergence import Language
from tests.support.runs import ROOT, SHARED_DATA
from tests.support.toy_audit import RUN, audits, enumerated, sampled, tilted

LANGUAGE = Language.built_in()
OPTIMUM = tilted(LANGUAGE, 0.5)
# As after long training: the policy hardly ever draws some tokens that the reference likes.
NOISE = torch.randn(LANGUAGE.reference.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
SHARPENED = (2 * LANGUAGE.reference + NOISE).log_softmax(-1)


def covers(bounds, truth):
    return bounds.low - 1e-9 <= truth <= bounds.high + 1e-9


def coverage(language, policy, found, key="bias"):
    """For each term, the number of audits whose interval holds the enumerated bias."""
    true, terms, _ = enumerated(language, policy)
    biases = [float((term - true).norm() / true.norm()) for term in terms]
    return {
        name(kl): sum(covers(getattr(audit.findings[n], key), biases[n]) for audit in found)
        for n, kl in enumerate(TABLE)
    }


@pytest.fixture(scope="module")
def trials():
    return list(audits(LANGUAGE, OPTIMUM, trials=100, batches=7))


def test_the_terms_are_those_of_the_documented_table_and_the_unbiased_ones_are_so():
    rows = set()
    for line in (
        (ROOT / "docs" / "kl.md").read_text().partition("## Every term")[2].partition("\nWith d(s)")[0].split("\n")
    ):
        if line.startswith("| `") and not line.startswith("| `term`"):
            term, levels, weighted = (cell.strip(" `").replace("*", "") for cell in line.split("|")[1:4])
            flags = {"either": [False, True], "yes": [True]}.get(weighted, [False])
            rows |= {(term, level or None, flag) for level in levels.split(", ") for flag in flags}
    assert {(kl.term, kl.level, kl.importance_weighted) for kl in TABLE} == rows
    true, terms, _ = enumerated(LANGUAGE, OPTIMUM)
    assert [kl for kl, term in zip(TABLE, terms, strict=True) if torch.allclose(term, true)] == UNBIASED


def test_the_intervals_cover_every_terms_enumerated_bias_and_are_narrow(trials):
    assert min(coverage(LANGUAGE, OPTIMUM, trials).values()) >= 90
    for number in range(len(TABLE)):
        assert np.median([each.findings[number].bias.high - each.findings[number].bias.low for each in trials]) < 0.45
    assert all(each.own.bias.low > 0 for each in trials)


def test_the_figures_of_the_reward_and_of_beta_cover_the_enumerated_ones(trials):
    true, terms, reward = enumerated(LANGUAGE, OPTIMUM)
    own = RUN.kl.beta * terms[[each.kl for each in trials[0].findings].index(trials[0].own.kl)]
    truths = {
        "reward_size": reward.norm() / true.norm(),
        "reward_push": -reward @ true / true.square().sum(),
        "term_pull": own @ true / true.square().sum(),
        "term_to_reward": own.norm() / reward.norm(),
        "reward_angle": 180,  # at the optimum
    }
    assert truths["reward_push"] == pytest.approx(RUN.kl.beta)
    for key, truth in truths.items():
        assert sum(covers(getattr(each.balance, key), float(truth)) for each in trials) >= 90, key
    same = np.median([each.same_pull(each.findings[0]) for each in trials])
    assert same == pytest.approx(float(truths["term_pull"]), rel=0.03)


def test_the_noise_is_one_batchs_distance_from_the_enumerated_mean(trials):
    true, terms, _ = enumerated(LANGUAGE, OPTIMUM)
    torch.manual_seed(1000)
    gradients, _ = sampled(LANGUAGE, OPTIMUM, 200, 16, 4)
    expected = (gradients[:, : len(TABLE)] - torch.stack(terms)).square().sum(-1).mean(0).sqrt() / true.norm()
    found = np.sqrt(np.mean([[term.noise**2 for term in each.findings] for each in trials], axis=0))
    assert found == pytest.approx(expected.numpy(), rel=0.1)


def test_the_sketchs_error_is_in_the_interval_even_without_any_noise():
    rng, hits = np.random.default_rng(0), 0
    x, y = rng.normal(size=(2, 4000))
    for _ in range(100):
        buckets, signs = rng.integers(256, size=4000), rng.choice([-1, 1], 4000)
        top, bottom = (np.tile(np.bincount(buckets, signs * each, 256), (30, 1)) for each in (x, y))
        hits += covers(ratio(product(top, top), product(bottom, bottom)), x @ x / (y @ y))
    assert 90 <= hits < 100


def test_the_advice_follows_from_the_interval(trials):
    def advised(audit, **kl):
        algorithm = RUN.model_copy(update={"kl": RUN.kl.model_copy(update=kl)})
        return advice(Audit(Measurement(1, algorithm, audit.batches)))

    assert "so to regularise the reverse KL, use" in advised(trials[0], term="k3-in-reward")
    assert "is unbiased in theory" in advised(trials[0], term="k1-in-reward")
    assert "has no KL term" in advised(trials[0], term="none")
    assert "do not settle whether" in advised(trials[0])  # its true bias is 0.26
    assert not any("k2-as-loss by sequence at" in advised(each, term="k3-in-reward") for each in trials)
    (near,) = audits(LANGUAGE, tilted(LANGUAGE, 2), 1, batches=16)
    assert "close enough" in advice(near)
    near.own = replace(near.own, misses_tail=True)
    assert "too rare to be drawn" in advice(near)


@pytest.mark.slow
def test_too_few_samples_are_said_to_be_so_and_the_number_that_is_named_settles_it():
    policy = tilted(LANGUAGE, 0.3)
    unsettled = [each for each in audits(LANGUAGE, policy, 8, batches=4, prompts=2) if not each.square.is_clear]
    assert len(unsettled) >= 5
    assert all(math.isinf(each.own.bias.high) and "do not settle it" in list(report(each))[-1] for each in unsettled)
    needed = int(np.median([int(advice(each).split()[-2]) for each in unsettled]))
    assert sum(each.square.is_clear for each in audits(LANGUAGE, policy, 5, needed, prompts=2)) >= 4


def test_at_the_reference_it_says_so():
    (audit,) = audits(LANGUAGE, LANGUAGE.reference, 1, batches=4)
    assert list(report(audit)) == [advice(audit)]
    assert "equals its reference" in advice(audit)
    assert all(row["at_reference"] and math.isnan(row["bias"]) for row in audit.rows())


def test_a_term_whose_large_ratios_were_not_drawn_is_marked(trials):
    short = [replace(each, metrics=each.metrics | {"kl/sequence_k3": -1.0}) for each in trials[0].batches]
    audit = Audit(Measurement(1, RUN, short))
    assert [each.kl for each in audit.findings if each.misses_tail] == [K3_OF_SEQUENCE]
    assert sum("*" in line for line in report(audit)) == 2
    assert sum(any(term.misses_tail for term in each.findings) for each in trials) <= 10


@pytest.mark.slow
def test_the_whole_vocabulary_covers_the_bias_of_k3_where_its_sampled_tokens_do_not():
    found = list(audits(LANGUAGE, SHARPENED, 100, batches=7))
    assert min(coverage(LANGUAGE, SHARPENED, found).values()) >= 90
    assert coverage(LANGUAGE, SHARPENED, found, "sampled_bias")["k3-as-loss by token"] < 85


@pytest.mark.slow
@pytest.mark.parametrize(("file", "batches"), [(None, 32), ("toy_language.json", 7)])
def test_the_intervals_cover_with_more_batches_and_in_another_language(file, batches):
    if file and not (SHARED_DATA / file).exists():
        pytest.skip(f"needs {file}")
    language = Language.read(SHARED_DATA / file) if file else LANGUAGE
    policy = tilted(language, 0.5)
    assert min(coverage(language, policy, list(audits(language, policy, 100, batches))).values()) >= 90
