"""A sharded learner in processes of its own, without Ray."""

import gc
import multiprocessing
import os
import tempfile
import weakref
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from unittest import mock

import pytest
import torch

from grpo.learner.ranks import RankSpec, load_shard, local_shard
from tests.support.learning import assert_same_gradient, build_learner, exported, learn, record_gradients

# With the default epsilon, Adam turns the rounding of a gradient near zero into a whole step.
TRAIN = {"learning_rate": 1e-3, "adam_epsilon": 1e-4}
_state = {}


class RankProcesses:
    """Each function is given a rank's learner. `environment` is a function of the rank."""

    def __init__(self, size, environment=lambda rank: {}):
        # With a fork server, the ranks share one import of torch and transformers. CUDA does not survive a fork.
        context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        context.set_forkserver_preload([__name__, "peft", "transformers.models.qwen3.modeling_qwen3"])
        self.folder = tempfile.TemporaryDirectory()
        self.pools = [ProcessPoolExecutor(1, context, _start, (environment(rank),)) for rank in range(size)]

    def build(self, spec, size=None):
        self.size = size or len(self.pools)
        init_method = f"file://{tempfile.mkdtemp(dir=self.folder.name)}/ranks"  # NCCL goes on reading it
        rank_specs = [RankSpec(rank, self.size, init_method, 60) for rank in range(self.size)]
        _results([self.pools[rank_spec.rank].submit(_build, spec, rank_spec) for rank_spec in rank_specs])

    def each(self, function, *args):
        return _results([pool.submit(_call, function, *args) for pool in self.pools[: self.size]])

    def run(self, function, *args):
        return self.each(function, *args)[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pool in self.pools:
            for process in pool._processes.values():
                process.kill()
            pool.shutdown()
        self.folder.cleanup()


def _start(environment):
    os.environ.update({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} | environment)
    torch.set_num_threads(1)


def _results(futures):
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()
    return [future.result() for future in futures]


def _build(spec, rank_spec):
    _state["learner"] = build_learner(spec, rank_spec)


def _call(function, *args):
    return function(_state["learner"], *args)


def drift_apart(learner):
    """Moves the policy off its reference, in the same way under any number of ranks."""
    generator = torch.Generator().manual_seed(0)
    for parameter in (p for p in learner.model.parameters() if p.requires_grad):
        noise = torch.zeros_like(parameter)
        load_shard(noise, 0.015 * torch.randn(parameter.shape, generator=generator))
        local_shard(parameter).add_(local_shard(noise))


def train(learner, batches, first_step=1):
    """Each step's metrics, each update's gradient, and the weights afterwards."""
    gradients = record_gradients(learner)
    metrics = [learn(learner, groups, step) for step, groups in enumerate(batches, first_step)]
    return metrics, list(gradients), exported(learner)


def elements_held(learner):
    """The elements that this rank holds of the policy, the reference and the optimiser's moments."""
    moments = [moment for state in learner.optimizer.state.values() for moment in state.values() if moment.ndim]
    kinds = learner.model.parameters(), learner.reference.policy.model.parameters(), moments
    return [sum(local_shard(tensor).numel() for tensor in tensors) for tensors in kinds]


def flat(weights):
    return torch.cat([weights[name].flatten().float() for name in sorted(weights)])


def assert_same_run(ours, theirs, start, tolerance=1e-4):
    """Two results of `train`. A group that is divided between ranks has its prompt in two packs."""
    for row, expected in zip(ours[0], theirs[0], strict=True):
        ignored = {"tokens/packed": 0}
        assert row | ignored == pytest.approx(expected | ignored, rel=10 * tolerance, abs=tolerance / 10)
    for gradient, expected in zip(ours[1], theirs[1], strict=True):
        assert_same_gradient(gradient, expected, tolerance)
    assert_same_gradient(flat(ours[2]) - start, flat(theirs[2]) - start, 10 * tolerance)


def compare(ranks, size, spec, batches):
    """Trains on `size` ranks and on one, which is returned."""
    alone = build_learner(spec)
    ranks.build(spec, size)
    drift_apart(alone)
    ranks.run(drift_apart)
    start = flat(exported(alone))
    results = ranks.each(train, batches)
    assert all(result[0] == results[0][0] for result in results)  # or the ranks would decide differently
    assert_same_run(results[0], train(alone, batches), start)
    return alone


def pack(learner, number):
    return learner.make_bucket(number, {0})


def references_left_by_drift(learner, samples):
    """For each reference that `drift` loads, whether any of its weights is left. Python collects no cycle meanwhile."""
    loaded, load = [], learner.models.starting_reference

    def watched():
        reference = load()
        loaded.append([weakref.ref(parameter) for parameter in reference.model.parameters()])
        return reference

    gc.disable()
    try:
        with mock.patch.object(learner.models, "starting_reference", watched):
            learner.drift(samples, len(samples), 1.0)
        return [any(weight() is not None for weight in weights) for weights in loaded]
    finally:
        gc.enable()
