"""The objective written the obvious way: one sample at a time, full logits, no code of the trainer's."""

import functools
import itertools
import statistics
from types import SimpleNamespace

import torch
from torch.distributions import Categorical, kl_divergence


def memoised(model):
    """The model as a function that makes the pass over each sequence only once. Its weights must not change."""
    forward = functools.cache(lambda token_ids: model(torch.tensor([list(map(int, token_ids))])))
    return lambda batch: forward(tuple(batch[0].tolist()))


def distributions(model, token_ids, temperature=1.0):
    """Row i is the log-distribution of token i + 1."""
    return (model(torch.tensor([list(map(int, token_ids))])).logits[0].float() / temperature).log_softmax(-1)


def sampled(model, sample, temperature):
    """The log-distribution that each sampled token was drawn from, the tokens, and their kept sets and log-probs.

    `sample` is a trajectory without forks, or an episode as a list of turns, each of which gets a pass of its own.
    """
    if not isinstance(sample, list):
        positions = list(sample.sampled_positions)
        table = distributions(model, sample.token_ids, temperature)[[p - 1 for p in positions]]
        return table, sample.token_ids[positions].tolist(), list(sample.kept), sample.sampler_logprobs
    tables, tokens, kept, sampler = [], [], [], []
    for turn in sample:
        whole = [*turn.context, *turn.sample.token_ids]
        tables.append(distributions(model, whole, temperature)[len(turn.context) - 1 : -1])
        tokens += turn.sample.token_ids.tolist()
        kept += turn.sample.kept
        sampler += turn.sample.logprobs.tolist()
    return torch.cat(tables), tokens, kept, sampler


def logprobs(model, trajectory, temperature=1.0):
    table, tokens, _, _ = sampled(model, trajectory, temperature)
    return table[range(len(tokens)), tokens]


def advantages(rewards, baseline, scale):
    if len(rewards) < 2:
        return [0.0] * len(rewards)
    results = []
    for i, reward in enumerate(rewards):
        peers = rewards if baseline == "group-mean" else rewards[:i] + rewards[i + 1 :]
        divisor = statistics.stdev(rewards) + 1e-6 if scale == "group" else 1
        results.append((reward - statistics.mean(peers)) / divisor)
    return results


def best_of_subsets(rewards, k, holding=None):
    """The best reward of each k-subset, or of each that holds that sample."""
    subsets = itertools.combinations(range(len(rewards)), min(k, len(rewards)))
    return [max(rewards[i] for i in subset) for subset in subsets if holding in (None, *subset)]


def centred(algorithm, rewards, i, greedy):
    if algorithm.baseline == "pass-at-k":
        own, every = (statistics.mean(best_of_subsets(rewards, algorithm.pass_k, each)) for each in (i, None))
        return own - every
    if algorithm.baseline == "greedy":
        return rewards[i] - (statistics.mean(rewards[:i] + rewards[i + 1 :] or [0]) if greedy is None else greedy)
    return advantages(rewards, algorithm.baseline, "none")[i]


def spread(algorithm, rewards):
    if algorithm.scale == "pass-at-k":
        return statistics.pstdev(best_of_subsets(rewards, algorithm.pass_k))
    return statistics.mean(map(abs, rewards)) if algorithm.scale == "mean" else statistics.stdev(rewards)


def estimate(name, new, reference):
    log_u = reference - new
    return {"k1": -log_u, "k2": log_u**2 / 2, "k3": log_u.exp() - 1 - log_u}[name]


def describe(trajectory, reward, models, temperature):
    """A sample as the policy, the old policy and the reference see it."""
    (new, tokens, sets, sampler), (old, *_), (reference, *_) = (sampled(m, trajectory, temperature) for m in models)
    picks = range(len(tokens)), tokens
    if sets:  # the other tokens get a probability of 0
        cut = torch.tensor([[token not in kept for token in range(new.shape[1])] for kept in sets])
        new, old, reference = (table.masked_fill(cut, -1e4).log_softmax(-1) for table in (new, old, reference))
    old, reference = old.detach(), reference.detach()
    return SimpleNamespace(
        reward=reward,
        sampler=torch.tensor(sampler),
        new=new[picks],
        old=old[picks],
        reference=reference[picks],
        entropy=Categorical(logits=new).entropy(),
        exact=kl_divergence(Categorical(logits=new), Categorical(logits=reference)),
        old_exact=kl_divergence(Categorical(logits=old), Categorical(logits=reference)),
    )


def by_sequence(kl):
    return (kl.level or ("sequence" if kl.term in ("k1-in-reward", "k3-in-reward") else "token")) == "sequence"


def penalty(kl, sample, t):
    """What token t pays in the reward."""
    if kl.term == "exact":
        return kl.beta * float(sample.old_exact[t + 1 :].sum())
    if kl.term.endswith("-in-reward"):
        return kl.beta * float(estimate(kl.term[:2], sample.old, sample.reference)[0 if by_sequence(kl) else t :].sum())
    return 0.0


def add_advantages(algorithm, groups, greedy_rewards):
    kl = algorithm.kl
    as_in_rloo = (
        algorithm.baseline in ("leave-one-out", "greedy") and algorithm.scale == "none" and not algorithm.whiten
    )
    before = kl.enters == "before-baseline" if kl.enters else as_in_rloo and kl.term != "exact"

    def returns(samples, t):
        return [sample.reward - before * penalty(kl, sample, t) for sample in samples]

    everyone = [sample for group in groups for sample in group]
    for group, greedy in zip(groups, greedy_rewards, strict=True):
        peers = {"none": [], "batch": everyone}.get(algorithm.scale, group)
        divisor = 1
        if len(peers) > 1:
            longest = max(len(sample.new) for sample in peers)
            divisor = max(spread(algorithm, returns(peers, t)) for t in range(longest)) + 1e-6
        for i, sample in enumerate(group):
            sample.gains = [centred(algorithm, returns(group, t), i, greedy) / divisor for t in range(len(sample.new))]
    mean, divisor = 0, 1
    if algorithm.whiten:
        firsts = [sample.gains[0] for sample in everyone]
        mean, divisor = statistics.mean(firsts), statistics.stdev(firsts) + 1e-6
    for sample in everyone:
        gains = [(gain - mean) / divisor - (not before) * penalty(kl, sample, t) for t, gain in enumerate(sample.gains)]
        sample.advantages = torch.tensor(gains)


def surrogate(algorithm, sample):
    clip, gain, ratio = algorithm.clip, sample.advantages, (sample.new - sample.old).exp()
    old_kl_penalty = 0
    clipped = (lambda r: r.clamp(1 - clip.low, 1 + clip.high)) if algorithm.old_kl.penalty is None else (lambda r: r)
    if algorithm.old_kl.penalty:
        old_kl_penalty = algorithm.old_kl.penalty * (ratio - 1 - ratio.log())
    if algorithm.surrogate == "reinforce":
        return old_kl_penalty - gain * sample.new
    if algorithm.surrogate == "clipped-weight":
        return old_kl_penalty - clipped(ratio).detach() * gain * sample.new
    if algorithm.surrogate == "soft-gate":
        tau = torch.where(gain > 0, algorithm.gate.positive, algorithm.gate.negative)
        return old_kl_penalty - gain * 4 / tau / (1 + (-tau * (ratio - 1)).exp())
    if algorithm.surrogate == "probability-mask":
        ours, theirs = sample.new.exp(), sample.sampler.exp()
        kept = torch.where(gain > 0, ours - theirs <= clip.high, theirs - ours <= clip.low)
        return old_kl_penalty - kept * gain * (ours / theirs if algorithm.mismatch.correction == "none" else ratio)
    if algorithm.surrogate == "sequence-ratio":
        geometric_mean = ratio.prod() ** (1 / len(ratio))
        plain = gain.min() == gain.max() and algorithm.mismatch.correction == "none"
        ratio = (
            geometric_mean.expand_as(ratio) if plain else geometric_mean.detach() * ratio / ratio.detach()
        )  # GSPO, or GSPO-token
    objective = torch.min(ratio * gain, clipped(ratio) * gain)
    if clip.dual:
        objective = torch.where(gain < 0, torch.max(objective, clip.dual * gain), objective)
    return old_kl_penalty - objective


def sample_loss(algorithm, sample):
    kl, mismatch, weights = algorithm.kl, algorithm.mismatch, torch.ones(len(sample.new))
    if mismatch.correction != "none":
        weights = (sample.old - sample.sampler).exp()
        weights = weights.prod().expand_as(weights) if mismatch.level == "sequence" else weights
        inside = (mismatch.min_weight <= weights) & (weights <= mismatch.max_weight)
        cut = weights.clamp(mismatch.min_weight, mismatch.max_weight)
        weights = cut if mismatch.correction == "truncate" else weights * inside
    total = (weights * (surrogate(algorithm, sample) - algorithm.entropy_bonus * sample.entropy)).sum()
    if kl.term.startswith("exact"):
        return total + kl.beta * (weights * sample.exact).sum()
    if not kl.term.endswith("-as-loss"):
        return total
    new, old, reference = sample.new, sample.old, sample.reference
    if by_sequence(kl):
        new, old, reference, weights = new.sum(), old.sum(), reference.sum(), weights.mean()
    term = estimate(kl.term[:2], new, reference)
    if kl.importance_weighted:
        term = term * ((new - old).exp() if kl.term == "k3-as-loss" else (new - old).exp().detach())
    return total + kl.beta * (weights * term).sum()


def loss(models, groups, algorithm, temperature, max_new_tokens, minibatch=slice(None)):
    """`models` are the policy, the old policy and the reference."""
    policy, old, reference = models
    described = []
    for number, group in enumerate(groups):
        # The groups outside the minibatch count only for the advantages, which do not depend on the policy.
        used = (policy if number in range(len(groups))[minibatch] else old, old, reference)
        scored = ((t, r) for t, r in zip(group.trajectories, group.rewards, strict=True) if r is not None)
        described.append([describe(t, r, used, temperature) for t, r in scored])
    add_advantages(algorithm, described, [group.greedy_reward for group in groups])
    samples = [sample for group in described[minibatch] for sample in group]
    if algorithm.aggregation == "token-mean":
        return sum(sample_loss(algorithm, s) for s in samples) / sum(len(s.new) for s in samples)
    if algorithm.aggregation == "sample-mean":
        return sum(sample_loss(algorithm, s) / len(s.new) for s in samples) / len(samples)
    return sum(sample_loss(algorithm, s) for s in samples) / (len(samples) * max_new_tokens)
