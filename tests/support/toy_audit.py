"""Audits of the lab's toy language, and the biases that enumeration gives them."""

from dataclasses import replace

import torch

from grpo.config.algorithm import AlgorithmSettings
from grpo.experiments.kl_audit.findings import Audit, Measurement
from grpo.experiments.kl_audit.terms import TABLE, as_in_table
from grpo.experiments.kl_lab.convergence import Responses, expected_loss
from grpo.learner.probes import Sketches
from grpo.objective.advantages import advantages
from grpo.objective.kl import exact_kl, k1, k2, k3

SIZE = 512  # far below the audit's own, so that the error of the sketch matters
RUN = AlgorithmSettings(baseline="leave-one-out", scale="none", aggregation="constant", kl={"beta": 0.5})


def tilted(language, beta):
    """[P, N, V]: the tokens' log-probs under π*, from its responses' probabilities."""
    chances = language.optimal_policy(beta).exp()[..., None] * language.mask
    places = (language.prefixes * language.reference.shape[-1] + language.tokens).flatten()
    counts = torch.zeros_like(language.reference).flatten(1).index_add(1, places, chances.flatten(1))
    return counts.view_as(language.reference).log().log_softmax(-1)


def enumerated(language, policy):
    """The reverse KL's gradient by its definition, each term's expected gradient, and the reward's."""
    logits = policy.clone().requires_grad_()
    unrewarded = replace(language, rewards=0 * language.rewards)
    ours, theirs = (language.token_logprobs(each).sum(-1) for each in (logits.log_softmax(-1), language.reference))
    losses = [exact_kl(ours, theirs).mean(), -(ours.exp() * language.rewards).sum(-1).mean()]
    losses += [
        expected_loss(unrewarded, AlgorithmSettings(scale="none", kl=kl), logits.log_softmax(-1)) for kl in TABLE
    ]
    true, reward, *terms = (torch.autograd.grad(loss, logits, retain_graph=True)[0].flatten() for loss in losses)
    return true, terms, reward


def sampled(language, policy, count, prompts, size):
    """[count, terms + 3, weights]: each batch's gradients, in the audit's order and then the forward KL's; and metrics.

    Each batch has a copy of the policy, so that one backward pass gives them all.
    """
    kinds = len(policy)
    copies = replace(language, reference=language.reference.repeat(count, 1, 1))
    logits = policy.repeat(count, 1, 1).requires_grad_()
    chances = language.token_logprobs(policy).sum(-1).exp()
    which = torch.randint(kinds, (count, prompts))
    drawn = torch.multinomial(chances[which.flatten()], size, replacement=True)
    copy = (which + kinds * torch.arange(count)[:, None]).flatten()[:, None]
    rows, mask, rewards = copy * chances.shape[1] + drawn, language.mask[drawn], language.rewards[copy % kinds, drawn]
    weights = torch.full((rows.numel(),), 1 / (prompts * size))

    def gradient(loss):
        return torch.autograd.grad(loss, logits)[0].view(count, -1)

    def of(settings, rewards):
        responses = Responses(copies, settings, logits.log_softmax(-1))
        gains = advantages(settings, rewards, responses.penalties.flatten(0, 1)[rows], mask)
        return gradient(responses.loss(rows.flatten(), gains.flatten(0, 1), weights))

    found = [of(as_in_table(kl), 0 * rewards) for kl in TABLE]
    found += [of(as_in_table(TABLE[-1]), rewards), of(RUN, 0 * rewards)]
    forward = exact_kl(copies.reference, logits.log_softmax(-1))[copy[..., None], language.prefixes[drawn]]
    found += [gradient((forward * mask).sum() / (prompts * size))]
    tokens = [language.token_logprobs(each)[copy % kinds, drawn] for each in (policy, language.reference)]
    values = {"kl/k1": k1(*tokens), "kl/k2": k2(*tokens), "kl/mean": k3(*tokens), "kl/exact_reverse": k3(*tokens)}
    values |= {f"kl/sequence_{each.__name__}": each(*(t.sum(-1) for t in tokens)) for each in (k1, k3)}
    means = {key: value.view(count, -1).mean(1).tolist() for key, value in values.items()}
    return torch.stack(found, 1), [{key: each[number] for key, each in means.items()} for number in range(count)]


def audits(language, policy, trials, batches, prompts=16, size=4):
    for seed in range(trials):
        torch.manual_seed(seed)
        gradients, metrics = sampled(language, policy, batches, prompts, size)
        buckets, signs = torch.randint(SIZE, gradients.shape[-1:]), 2 * torch.randint(2, gradients.shape[-1:]) - 1
        sketches = gradients.new_zeros(*gradients.shape[:2], SIZE).index_add(2, buckets, gradients * signs)
        found = [Sketches(each[:-1], each[-1], own) for each, own in zip(sketches, metrics, strict=True)]
        yield Audit(Measurement(1, RUN, found))
