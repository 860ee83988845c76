"""A naive supervised loss, and the examples that a config comes to."""

from itertools import groupby

import torch

from grpo.config.loading import load_config
from grpo.preflight.plan import make_plan
from grpo.runs.secrets import start_user_code
from tests.support.learning import record_gradients


def naive_loss(model, pairs):
    """Takes (context, tokens) for each turn, and uses transformers' own loss."""
    total = 0
    for context, tokens in pairs:
        labels = torch.tensor([[-100] * len(context) + tokens])
        total = total + model(torch.tensor([context + tokens]), labels=labels).loss * len(tokens)
    return total / sum(len(tokens) for _, tokens in pairs)


def naive_loss_and_gradient(model, examples):
    loss = naive_loss(model, [(t.context.tolist(), t.sample.token_ids.tolist()) for turns in examples for t in turns])
    return loss.item(), torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])


def supervise(learner, examples):
    gradients = record_gradients(learner)
    return learner.supervised_step(examples, 1).metrics["loss"], gradients[0]


def warm_up_plan(settings):
    with start_user_code(config := load_config(settings)) as code:
        return make_plan(config, code, training=False, only_warm_up=True)


def bracketed(trajectory, tokenizer):
    """Each branch's text, with what is trained on in ⟦brackets⟧."""
    texts = []
    for branch in trajectory.branches:
        marked = [(place in list(branch.sampled_positions), token) for place, token in enumerate(branch.token_ids)]
        pieces = ((key, tokenizer.decode([token for _, token in run])) for key, run in groupby(marked, lambda m: m[0]))
        texts.append("".join(f"⟦{text}⟧" if is_trained else text for is_trained, text in pieces))
    return texts
