"""Whole runs on GPUs. Each skips without the GPUs or the packages that it needs."""

from importlib.util import find_spec

import pytest
import torch

import grpo
from grpo.cluster.placement import cluster_machines, this_machine
from grpo.cluster.runtime import local_ray
from grpo.trainer import Trainer
from rollout_workers.engine import vllm_device, vllm_installed
from tests.support.runs import plan_for, tiny_config

pytestmark = pytest.mark.skipif(not (torch.cuda.is_available() and find_spec("ray")), reason="needs a GPU and Ray")


@pytest.mark.parametrize(
    ("engine", "gpus", "transport", "overrides"),
    [
        ("transformers", 1, "cuda-ipc", ["cluster.share_gpus=true", "model.dtype=bfloat16"]),
        ("transformers", 1, "object-store", ["cluster.share_gpus=true", "sync.transport=object-store", "lora.rank=8"]),
        ("vllm", 1, "cuda-ipc", ["cluster.share_gpus=true"]),
        ("vllm", 1, "cuda-ipc", ["cluster.share_gpus=true", "model.dtype=bfloat16", "lora.rank=8"]),
        ("vllm", 2, "cuda-ipc", ["cluster.share_gpus=true", "learner.workers=2", "rollout.workers=2"]),
        ("vllm", 2, "nccl", []),
        ("vllm", 6, "nccl", ["learner.workers=2", "rollout.workers=2", "rollout.tensor_parallel=2"]),
    ],
)
def test_a_run_learns_and_stays_in_sync(tiny, tmp_path, engine, gpus, transport, overrides):
    if torch.cuda.device_count() < gpus or (engine == "vllm" and not (vllm_installed() and vllm_device() == "cuda")):
        pytest.skip(f"needs {gpus} GPUs and {engine}")
    config = tiny_config(tiny(tie_word_embeddings=True), tmp_path)
    overrides = [f"rollout.engine={engine}", "train.steps=6", "sync.bucket_mib=0.01", *overrides]
    assert plan_for(config, overrides).engine_spec.transport == transport
    result = grpo.train(config, overrides)  # which stops at a gap over the limit
    assert result.evaluations[-1]["reward/mean"] > result.evaluations[0]["reward/mean"]


def test_a_shared_gpu_outlasts_a_lost_worker_and_saves_when_interrupted(tiny, tmp_path, monkeypatch):
    step = Trainer.step

    def with_faults(trainer, number):
        if number == 2:
            trainer.sync.pool.workers[0].stop()
        if number == 4:
            raise KeyboardInterrupt
        step(trainer, number)

    config = tiny_config(tiny(), tmp_path)
    overrides = ["rollout.engine=transformers", "cluster.share_gpus=true", "train.steps=5"]
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", with_faults)
        with pytest.raises(KeyboardInterrupt):
            grpo.train(config, overrides)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-000003"]
    assert [row["step"] for row in grpo.train(config, overrides, resume=True).metrics] == [1, 2, 3, 4, 5]


def test_a_cluster_describes_its_gpus_as_torch_does():
    with local_ray():
        (seen,), own = cluster_machines(60), this_machine()
    assert (seen.gpus, seen.gpu_name, seen.has_bfloat16) == (own.gpus, own.gpu_name, own.has_bfloat16)
    assert seen.gpu_memory == pytest.approx(own.gpu_memory, rel=0.03)
