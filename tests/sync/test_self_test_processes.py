"""The sync's self-test with engines that span processes, or lose them."""

import signal

import pytest

import grpo
from rollout_workers.engine import ENGINES
from tests.support.faults import mortal_engine
from tests.support.runs import needs_vllm, tiny_config

pytestmark = [pytest.mark.slow, needs_vllm]


def test_gpt_oss_passes_the_self_test_with_tensor_parallelism(tiny, tmp_path):
    config = tiny_config(tiny("gpt_oss", num_key_value_heads=2, intermediate_size=128), tmp_path)
    result = grpo.train(config, ["rollout.tensor_parallel=2", "learner.workers=2"])
    assert max(row["sync/logprob_gap"] for row in result.metrics) < 1e-4


def test_the_self_test_is_repeated_if_its_only_worker_is_lost(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(ENGINES, "vllm", mortal_engine(tmp_path, {0: ("receive", signal.SIGKILL)}))
    assert len(grpo.train(tiny_config(tiny(), tmp_path)).metrics) == 3
    assert (tmp_path / "struck-0").exists()
