"""Our stepping, aborting and cache reset under a GPU's scheduler, which starts a pass before the last one is read."""

import random

import torch
from transformers import AutoModelForCausalLM

from grpo.learner.weights import Sender
from grpo.types import Trajectory
from rollout_workers.types import Request, Sampling
from tests.support import naive

STOPS = (2, 3, 7)


def requests(count, first=0):
    prompts = {n: tuple(random.Random(n).choices(range(5, 64), k=20 + n % 9)) for n in range(first, first + count)}
    return {n: (Request(prompt, 100 * n), Sampling(2, 60, 1.0, STOPS[: n % 4])) for n, prompt in prompts.items()}


def two_models(folder):
    first, second = (AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False) for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    for parameter in second.parameters():
        parameter += 0.05 * torch.randn(parameter.shape, generator=generator)
    return first, second


def send(worker, engine, model, version):
    worker.call(engine.begin_weights).result()
    worker.call(engine.receive_weights, Sender().pack(dict(model.state_dict()))).result()
    worker.call(engine.finish_weights, version).result()


def check_versions_in_flight(worker, engine, folder):
    """The weights change after every few passes, and the cache is so small that vLLM also preempts by itself."""
    models, given, version = two_models(folder), requests(8), 0
    ended = worker.call(engine.advance, given, 0, True).result().ended
    while len(ended) < len(given):
        version += 1
        send(worker, engine, models[version % 2], version)
        for _ in range(1 + version % 3):
            ended |= worker.call(engine.advance, {}, 0, False).result().ended
    assert max(len(sample.version_spans) for group in ended.values() for sample in group) > 10
    for number, group in ended.items():
        for sample in group:
            tables = [
                naive.logprobs(m, Trajectory.from_sample(given[number][0].prompt_ids, sample), 1.0) for m in models
            ]
            versions = [version for version, tokens in sample.version_spans for _ in range(tokens)]
            expected = torch.stack([tables[version % 2][place] for place, version in enumerate(versions)])
            torch.testing.assert_close(torch.tensor(sample.logprobs), expected.float(), atol=1e-3, rtol=0)


def check_what_is_given_up_leaves_no_trace(worker, engine, folder):
    """Requests are dropped with a pass under way, and their numbers come again, after a sync and without one."""
    models, wanted = two_models(folder), requests(4, 10)
    again = dict(enumerate(wanted.values()))
    for version in (0, 1):
        worker.call(engine.advance, requests(4), 0, True).result()
        if version:
            send(worker, engine, models[version], version)
        ended = worker.call(engine.advance, again, None, True).result().ended
        assert ended.keys() == again.keys()
        for number, group in ended.items():
            for sample in group:
                trajectory = Trajectory.from_sample(again[number][0].prompt_ids, sample)
                expected = naive.logprobs(models[version], trajectory, 1.0).float()
                torch.testing.assert_close(torch.tensor(sample.logprobs), expected, atol=1e-3, rtol=0)
                assert sample.weights_version == version
        assert worker.call(engine.unfinished).result() == 0
