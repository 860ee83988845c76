"""All that surrounds CUDA on a GPU, run on a CPU in real vLLM."""

import inspect

import pytest

import grpo
from grpo.errors import ActorLostError
from grpo.learner import actors
from grpo.preflight import fitting, plan
from grpo.trainer import Trainer
from rollout_workers.engine import ENGINES
from rollout_workers.types import EngineSpec, Phase, Turns
from rollout_workers.vllm_engine import engine_arguments
from tests.support.runs import needs_vllm, tiny_config
from tests.support.without_cuda import recording, share_the_cpu

pytestmark = [needs_vllm, pytest.mark.usefixtures("warm_processes")]


@pytest.fixture
def train(tiny, tmp_path, monkeypatch):
    engine, learner = recording(journal := tmp_path / "journal")
    monkeypatch.setitem(ENGINES, "vllm", engine)
    monkeypatch.setattr(actors, "Learner", learner)

    def run(*overrides):
        config = tiny_config(tiny(tie_word_embeddings=True), tmp_path)
        result = grpo.train(config, ["sync.bucket_mib=0.05", *overrides])
        assert max(row["sync/logprob_gap"] for row in result.metrics) < 1e-4
        assert result.evaluations[-1]["reward/mean"] > result.evaluations[0]["reward/mean"]
        return [line.strip() for line in journal.read_text().splitlines()]

    return run


def without_buckets(journal):
    return [event for event in journal if event not in ("bucket", "update_weights")]


def test_on_a_shared_gpu_each_side_makes_room_before_the_other_takes_it(train, monkeypatch):
    share_the_cpu(monkeypatch)
    journal = without_buckets(train("eval.drift=true"))
    step = journal.index("step")
    assert journal[step - 3 : step + 9] == [
        *("generate", "sleep 1", "set_phase LEARN", "step"),
        *("set_phase SYNC", "wake_up ['weights']", "start_weight_update", "finish_weight_update"),
        *("set_phase SAMPLE", "wake_up ['kv_cache']", "generate", "sleep 1"),
    ]
    # The same for all else, from the start to the last evaluation. 2 is all that a side needs, 1 its weights.
    engine_after = {"sleep 1": 0, "wake_up ['weights']": 1, "wake_up ['kv_cache']": 2}
    learner_after = {"set_phase SAMPLE": 0, "set_phase SYNC": 1, "set_phase LEARN": 2, "build": 2}
    engine, learner = 2, 0
    for event in journal:
        engine, learner = engine_after.get(event, engine), learner_after.get(event, learner)
        assert engine + learner <= 2
        if event not in engine_after | learner_after:
            assert engine == (2 if event == "generate" else 1 if "weight_update" in event else 0) == 2 - learner
    assert {"save", "drift", "perturb", "logprobs"} <= set(journal)


def test_nothing_is_moved_on_a_shared_gpu_that_holds_both_sides(train, monkeypatch):
    share_the_cpu(monkeypatch, gib=80)
    assert not [event for event in train() if event.startswith(("sleep", "wake_up", "set_phase"))]


def test_an_engine_that_only_frees_its_cache_keeps_its_weights_beside_the_learner(train, monkeypatch):
    share_the_cpu(monkeypatch)
    monkeypatch.setattr(fitting, "_turns", lambda *_: Turns(Phase.SYNC, Phase.LEARN))
    journal = without_buckets(train())
    step = journal.index("step")
    assert journal[step - 4 : step + 7] == [
        *("generate", "sleep 0", "release_kv_cache_memory", "set_phase LEARN", "step"),
        *("set_phase LEARN", "start_weight_update", "finish_weight_update"),
        *("set_phase LEARN", "wake_up ['kv_cache']", "generate"),
    ]
    assert not {"sleep 1", "set_phase SYNC", "set_phase SAMPLE"} & set(journal)


def test_a_worker_that_is_replaced_on_a_shared_gpu_is_the_only_one_sent_to(train, monkeypatch):
    """A bucket that nobody opens would keep its GPU memory for ever."""
    step = Trainer.step
    share_the_cpu(monkeypatch)

    def lose_one(trainer, number):
        if number == 2:
            trainer.sync.pool.lost[trainer.sync.pool.workers[1]] = ActorLostError("it is gone")
        step(trainer, number)

    monkeypatch.setattr(Trainer, "step", lose_one)
    journal = train("rollout.workers=2", "learner.workers=2")
    assert journal.count("finish_weight_update") == 2 * (2 + 3) + 1
    assert journal.count("bucket") == journal.count("update_weights") > 11


def test_a_broadcast_reaches_every_engine_from_a_sharded_learner(train, monkeypatch):
    monkeypatch.setattr(plan, "with_transports", lambda _, found, __: [(found[0], "nccl")])
    journal = train("rollout.workers=2", "learner.workers=2")
    assert journal.count("finish_weight_update") == 2 * (2 + 3)  # the self-test's two syncs, and the steps'
    assert not [event for event in journal if event.startswith(("sleep", "set_phase"))]
    assert journal.count("logprobs") == 2 * 3 + journal.count(
        "perturb"
    )  # on each rank, one for all the workers' probes


@pytest.mark.parametrize(
    ("options", "receiver"),
    [
        ({"transport": "cuda-ipc", "shares_gpu": True, "turns": Turns()}, "IPCWeightTransferEngine"),
        ({"transport": "cuda-ipc", "shares_gpu": True}, "IPCWeightTransferEngine"),
        ({"transport": "nccl", "tensor_parallel": 2}, "NCCLWeightTransferEngine"),
    ],
)
def test_a_gpu_engine_is_built_from_arguments_that_vllm_takes(tiny, options, receiver):
    from vllm import LLM, EngineArgs
    from vllm.distributed.weight_transfer import WeightTransferEngineFactory

    arguments = engine_arguments(EngineSpec(str(tiny()), "bfloat16", "cuda", 64, 8, **options))
    inspect.signature(LLM).bind(**arguments)
    parsed = EngineArgs(**arguments)
    assert WeightTransferEngineFactory._registry[parsed.weight_transfer_config.backend]().__name__ == receiver
    assert parsed.enable_sleep_mode == ("turns" in options)
    assert parsed.tensor_parallel_size == options.get("tensor_parallel", 1)


@pytest.mark.parametrize(
    ("family", "usable", "backend"), [(100, False, "FLASH_ATTN"), (100, True, None), (90, False, None)]
)
def test_a_b200_gets_another_attention_if_flashinfer_cannot_compile(tiny, monkeypatch, family, usable, backend):
    from vllm import EngineArgs
    from vllm.platforms import current_platform

    monkeypatch.setattr(type(current_platform), "is_device_capability_family", lambda _, asked: asked == family)
    monkeypatch.setattr("vllm.utils.flashinfer.has_flashinfer", lambda: usable)
    assert (
        EngineArgs(**engine_arguments(EngineSpec(str(tiny()), "bfloat16", "cuda", 64, 8))).attention_backend == backend
    )
