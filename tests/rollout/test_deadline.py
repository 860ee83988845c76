"""`recovery.call_timeout` measures the time without progress, in real vLLM."""

import time

import pytest

from grpo.sync.pool import PoolCache, PoolSpec
from rollout_workers.engine import ENGINES
from rollout_workers.types import EngineSpec, Request, Sampling
from tests.support.faults import SlowEngine
from tests.support.processes import actor_options
from tests.support.rollouts import generate
from tests.support.runs import needs_vllm

pytestmark = [needs_vllm, pytest.mark.usefixtures("shared_ray")]


def test_a_slow_engine_outlives_the_deadline_and_a_stuck_one_is_replaced(tiny, tmp_path, monkeypatch, notes):
    monkeypatch.setitem(ENGINES, "vllm", SlowEngine)
    spec, options = EngineSpec(str(tiny()), "float32", "cpu", max_length=64, concurrency=2), actor_options(tmp_path)

    def tokens():
        (group,) = generate(pool, [Request((1, 5, 6), 0)], Sampling(2, 20, 1.0))  # none ends before the last step
        return [list(sample.token_ids) for sample in group]

    with PoolCache().open(PoolSpec("vllm", spec, 1, options.resources), options) as pool:
        pool.wait_until_started()
        expected, (first,) = tokens(), pool.workers
        first.options = actor_options(tmp_path, call_timeout=2)
        first.call(SlowEngine.slow_down, 0.25).result()
        start = time.monotonic()
        assert tokens() == expected
        assert time.monotonic() - start > 2 * 2
        assert (pool.workers, notes) == ([first], [])

        first.call(SlowEngine.slow_down, 0.01, stuck_after=3).result()
        assert tokens() == expected
        assert pool.workers != [first]
        assert "has made no progress in `advance` for 2 s (recovery.call_timeout)" in notes[0]
