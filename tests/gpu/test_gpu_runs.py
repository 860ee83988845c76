"""Whole runs in real vLLM. Starting one takes most of its time, so each checks several things.

Without a GPU, `--rehearse` runs them on the CPU, with a GPU's scheduler and with stand-ins for CUDA's own calls.
"""

import json
from statistics import fmean

import psutil
import pytest
import torch

import grpo
from grpo.cluster.placement import cluster_machines, this_machine
from grpo.cluster.runtime import local_ray
from grpo.learner import actors
from grpo.preflight import fitting, plan
from grpo.preflight.machines import why_no_vllm
from grpo.trainer import Trainer
from rollout_workers.engine import ENGINES
from rollout_workers.types import Phase, Turns
from tests.support.episodes import game_config
from tests.support.runs import plan_for, tiny_config
from tests.support.without_cuda import DEVICE, recording, share_the_cpu

pytestmark = pytest.mark.skipif(bool(why_no_vllm(DEVICE)), reason="needs vLLM")
ONE_GPU = ["learner.workers=1", "rollout.workers=1", "cluster.share_gpus=true"]
UNCOMPILED = ["rollout.engine_args.enforce_eager=true", "learner.sparse_attention=false"]
SHAPE = {"head_dim": 64, "tie_word_embeddings": True}
MIB = 2**20


@pytest.fixture
def place(monkeypatch, tmp_path):
    """Returns a function that checks the plan's transport. In a rehearsal it first arranges for that transport."""

    def check(config, overrides, transport):
        if DEVICE == "cpu":
            engine, learner = recording(tmp_path / "journal")
            monkeypatch.setitem(ENGINES, "vllm", engine)
            monkeypatch.setattr(actors, "Learner", learner)
            if transport == "nccl":
                monkeypatch.setattr(plan, "with_transports", lambda _, found, __: [(found[0], "nccl")])
            else:
                share_the_cpu(monkeypatch, gib=80)
        spec = plan_for(config, overrides).engine_spec
        assert (spec.device, spec.transport) == (DEVICE, transport)
        return spec

    return check


def before_each_step(monkeypatch, action):
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda trainer, number: (action(trainer, number), step(trainer, number))[1])


def assert_learns(result):
    """The run itself stops at a failed self-test, and at a gap over the limit."""
    assert result.evaluations[-1]["reward/mean"] > result.evaluations[0]["reward/mean"]


def test_twenty_cycles_of_sleep_and_cuda_ipc_learn_in_flat_memory(tiny, tmp_path, monkeypatch, place, record_property):
    """All is as by default, with compiling and CUDA graphs, but with the allocator that many users ask for."""
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        monkeypatch.setenv(cache, "1")  # In a rehearsal, a CPU would keep a bfloat16 kernel for each length of a pass.
    config, sizes = tiny_config(tiny(**SHAPE, intermediate_size=8192), tmp_path), []  # a sync sends 6 MiB
    overrides = [*ONE_GPU, "cluster.always_offload=true", "model.dtype=bfloat16", "train.steps=24", "sync.bucket_mib=1"]
    overrides += ["train.learning_rate=3e-4"]

    def measure(trainer, _):
        (rank,), (worker,) = trainer.learner.actors, trainer.sync.pool.workers
        free, total = rank.run(torch.cuda.mem_get_info).result() if DEVICE == "cuda" else (0, 0)
        resident = [actor.run(lambda: psutil.Process().memory_info().rss).result() for actor in (rank, worker)]
        sizes.append([size / MIB for size in (total - free, *resident)])

    assert place(config, overrides, "cuda-ipc").turns == Turns(Phase.LEARN, Phase.SAMPLE)
    before_each_step(monkeypatch, measure)
    result = grpo.train(config, overrides)
    growth = [fmean(each[-4:]) - fmean(each[4:8]) for each in zip(*sizes, strict=True)]
    rewards = [row["reward/mean"] for row in result.evaluations]
    record_property("measured", {"growth_mib": growth, "rewards": rewards, "step": result.metrics[-1]})
    assert rewards[-1] > 2 * rewards[0]
    assert max(growth) < 48  # To keep each sync's weights would add 96.


def test_lora_learns_with_top_p_while_both_sides_stay_on_the_gpu(tiny, tmp_path, place):
    config = tiny_config(tiny(**SHAPE), tmp_path)
    overrides = [*ONE_GPU, *UNCOMPILED, "model.dtype=bfloat16", "lora.rank=8", "rollout.top_p=0.95", "train.steps=8"]
    assert place(config, overrides, "cuda-ipc").turns is None
    assert_learns(grpo.train(config, overrides))


def test_a_run_outlasts_a_lost_worker_and_an_interrupt_while_vllm_frees_its_cache(tiny, tmp_path, monkeypatch, place):
    config, overrides = tiny_config(tiny(**SHAPE), tmp_path), [*ONE_GPU, *UNCOMPILED, "train.steps=6"]
    monkeypatch.setattr(fitting, "_turns", lambda *_: Turns(Phase.SYNC, Phase.SYNC))
    place(config, overrides, "cuda-ipc")

    def strike(trainer, number):
        if number == 2:
            trainer.sync.pool.workers[0].stop()
        if number == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        before_each_step(patch, strike)
        with pytest.raises(KeyboardInterrupt):
            grpo.train(config, overrides)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-000003"]
    result = grpo.train(config, overrides, resume=True)
    assert [row["step"] for row in result.metrics] == [1, 2, 3, 4, 5, 6]
    assert result.metrics[3]["kl/mean"] > 0  # so the policy was restored, and the reference was not moved
    assert json.loads((tmp_path / "run" / "run.json").read_text())["resumes"][0]["changes"] == []
    assert_learns(result)


def test_episodes_learn_with_a_sync_through_the_object_store(tiny, tmp_path, place):
    config = game_config(tiny(**SHAPE, max_position_embeddings=2048), tmp_path)
    overrides = [*ONE_GPU, *UNCOMPILED, "sync.transport=object-store", "cluster.always_offload=true", "train.steps=6"]
    place(config, overrides, "object-store")
    assert_learns(grpo.train(config, overrides))


@pytest.mark.parametrize(
    ("gpus", "transport", "overrides"),
    [
        (2, "cuda-ipc", "cluster.share_gpus=true learner.workers=2 rollout.workers=2"),
        (2, "nccl", "learner.workers=1 rollout.workers=1 max_staleness=2 rollout.in_flight=true"),
        (6, "nccl", "learner.workers=2 rollout.workers=2 rollout.tensor_parallel=2"),
    ],
)
def test_a_run_on_several_gpus_learns(tiny, tmp_path, place, gpus, transport, overrides):
    if (torch.cuda.device_count() or 2) < gpus:  # the stand-ins do not reach a tensor-parallel engine's processes
        pytest.skip(f"needs {gpus} GPUs")
    config = tiny_config(tiny(**SHAPE), tmp_path)
    overrides = [*overrides.split(), *UNCOMPILED, "train.steps=8", "sync.bucket_mib=0.01"]
    place(config, overrides, transport)
    assert_learns(grpo.train(config, overrides))


@pytest.mark.needs_cuda
def test_a_cluster_describes_its_gpus_as_torch_does():
    with local_ray():
        (seen,), own = cluster_machines(60), this_machine()
    assert (seen.gpus, seen.gpu_name, seen.has_bfloat16) == (own.gpus, own.gpu_name, own.has_bfloat16)
    assert seen.gpu_memory == pytest.approx(own.gpu_memory, rel=0.03)
