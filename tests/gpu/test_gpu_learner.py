"""The learner on a GPU, against itself on a CPU. These need neither Ray nor vLLM.

Compiling FlexAttention takes longer than a test, so those whose trees are too small for it turn it off.
"""

from dataclasses import replace

import pytest
import torch

from grpo.config.teacher import TeacherSettings
from grpo.learner import attention
from grpo.learner.learner import Learner
from grpo.learner.offload import SLAB_BYTES, Offloader
from rollout_workers.transformers_engine import TransformersEngine
from rollout_workers.types import EngineSpec, Phase
from tests.support.learning import (
    assert_same_gradient,
    exported,
    from_turns,
    learn,
    learner_spec,
    long_groups,
    mostly_equal,
    random_episodes,
    random_groups,
)
from tests.support.ranks import TRAIN, RankProcesses, assert_same_run, compare, drift_apart, flat, pack, train

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # in a rehearsal
TOLERANCES = {"float32": 1e-3, "bfloat16": 0.1}
# Trees of several sizes, none a multiple of a block.
LONG = [long_groups(0, 2, 6, 70, 170), long_groups(1, 5, 8, 50, 190), long_groups(2, 1, 9, 20, 200)]


def drifted(spec):
    drift_apart(learner := Learner(spec))
    return learner


@pytest.fixture(autouse=True)
def fresh_compiler():
    """torch compiles at most eight variants of a function, which is enough for a run but not for all these models."""
    torch.compiler.reset()


@pytest.fixture(scope="module")
def ranks():
    def own_gpu(rank):
        if torch.cuda.device_count() > 1:
            return {"CUDA_VISIBLE_DEVICES": f"GPU-{torch.cuda.get_device_properties(rank).uuid}"}
        return {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1"}  # NCCL refuses two ranks on a GPU of one host

    with RankProcesses(2, own_gpu) as processes:
        yield processes


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("lora", [None, {"rank": 4}])
@pytest.mark.parametrize("term", ["k3-as-loss", "exact"])
def test_a_gpu_gives_the_gradient_of_a_cpu(tiny, dtype, lora, term):
    spec = learner_spec(tiny(), {"kl": {"term": term}}, lora=lora, sparse_attention=False)
    ours, theirs = (
        train(drifted(s), [random_groups(0)])[1][0] for s in (replace(spec, device=DEVICE, dtype=dtype), spec)
    )
    assert_same_gradient(ours, theirs, TOLERANCES[dtype])


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("feature", ["shared prefix", "float32 head", "teacher", "random prefix", "episodes"])
def test_a_feature_gives_the_gradient_and_the_drift_of_a_cpu(tiny, dtype, feature):
    algorithm = {"random_prefix": {"min_tokens": 2}} if feature == "random prefix" else {}
    teacher = TeacherSettings(name=str(tiny("llama"))) if feature == "teacher" else None
    settings = {"micro_batch_tokens": 700, "sparse_attention": feature == "shared prefix"}
    spec = learner_spec(tiny(), algorithm, {"learning_rate": 0.0}, **settings)
    spec = replace(spec, teacher=teacher, float32_head=feature == "float32 head")
    groups = from_turns(random_episodes(0)) if feature == "episodes" else random_groups(0)
    if feature == "shared prefix":
        groups = long_groups(0, 1, 12, 300, 190)
    learners = [drifted(each) for each in (replace(spec, device=DEVICE, dtype=dtype), spec)]
    (metrics, ours, _), (_, theirs, _) = (train(learner, [groups]) for learner in learners)
    assert_same_gradient(ours[0], theirs[0], TOLERANCES[dtype])
    if feature == "shared prefix":
        assert 700 < metrics[0]["tokens/packed"] <= 300 + sum(each.length for each in groups[0].trajectories)
    found, expected = (learner.drift(groups[0].trajectories, 4, 0.8) for learner in learners)
    assert found == pytest.approx(expected, rel=2 * TOLERANCES[dtype])


def test_a_gpu_thins_as_a_cpu_does(tiny):
    spec = learner_spec(tiny(), {"thinning": True}, sparse_attention=False)
    batches = [mostly_equal(random_groups(0, prompts=8))]
    ours, theirs = (train(drifted(each), batches) for each in (replace(spec, device=DEVICE), spec))
    assert ours[0][0]["groups/thinned"] == theirs[0][0]["groups/thinned"] > 0
    assert_same_gradient(ours[1][0], theirs[1][0], TOLERANCES["float32"])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "lora"), [("float32", None), ("bfloat16", None), ("bfloat16", {"rank": 4})])
def test_compiled_layers_give_the_gradient_of_a_cpu(tiny, dtype, lora):
    spec = learner_spec(tiny(), train={"learning_rate": 0.0}, lora=lora, micro_batch_tokens=700)
    compiled = replace(spec, device=DEVICE, dtype=dtype, settings=spec.settings.model_copy(update={"compile": True}))
    batches = [random_groups(0), long_groups(0, 1, 12, 300, 190), LONG[1]]  # the dense mask, a shared prefix, blocks
    ours, theirs = (train(drifted(each), batches)[1] for each in (compiled, spec))
    for gradient, expected in zip(ours, theirs, strict=True):
        assert_same_gradient(gradient, expected, TOLERANCES[dtype])


@pytest.mark.needs_cuda
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_sparse_attention_gives_the_gradient_of_single_samples_on_a_cpu(tiny, monkeypatch, dtype):
    made, real = [], attention.block_mask
    monkeypatch.setattr(attention, "block_mask", lambda *args: made.append(real(*args)) or made[-1])
    folder, still = tiny(num_attention_heads=6, num_key_value_heads=2), {"learning_rate": 0.0}
    ours = train(drifted(learner_spec(folder, train=still, device="cuda", dtype=dtype)), LONG)
    theirs = train(drifted(learner_spec(folder, train=still, prefix_tree=False)), LONG)
    for gradient, expected in zip(ours[1], theirs[1], strict=True):
        assert_same_gradient(gradient, expected, TOLERANCES[dtype])
    assert len({mask.seq_lengths for mask in made}) >= 3
    assert max(mask.sparsity() for mask in made) > 75  # per cent; a causal mask's is under 50


@pytest.mark.needs_cuda
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_flex_attention_is_compiled_at_the_start_and_passes_its_test(tiny, monkeypatch, dtype):
    kernel, calls = attention._flex_kernel("cuda"), set()

    def recorded(query, *states, **options):
        calls.add((query.dtype, query.requires_grad))
        return kernel(query, *states, **options)

    monkeypatch.setattr(attention, "_flex_kernel", lambda _: recorded)
    assert Learner(learner_spec(tiny(), device="cuda", dtype=dtype)).models.no_sparse_reason is None
    assert calls == {(getattr(torch, dtype), True), (getattr(torch, dtype), False)}


@pytest.mark.needs_cuda
def test_a_kernel_that_does_not_compile_gives_way_to_the_dense_mask(tiny):
    folder = tiny(head_dim=8)  # Triton multiplies no matrices narrower than 16.
    learner = drifted(learner_spec(folder, device="cuda"))
    assert "FlexAttention failed its test" in learner.models.no_sparse_reason
    theirs = train(drifted(learner_spec(folder, prefix_tree=False)), LONG[:1])
    assert_same_gradient(train(learner, LONG[:1])[1][0], theirs[1][0], TOLERANCES["float32"])


@pytest.mark.needs_cuda
def test_offloading_pins_little_more_than_it_holds_however_often_it_is_repeated():
    tensors = [torch.randn(2**24 + 1, device="cuda") for _ in range(16)]  # Rounding each one would double it.
    expected, offloader = [tensor.clone() for tensor in tensors], Offloader(torch.device("cuda"))
    before = torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)
    for _ in range(3):
        offloader.offload(tensors)
        assert all(piece.is_pinned() for slices in offloader.offloaded.values() for piece in slices)
        offloader.reload(tensors)
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] - before <= 2**30 + SLAB_BYTES
    assert all(map(torch.equal, tensors, expected))


@pytest.mark.needs_cuda
def test_the_learner_gives_its_memory_back_and_goes_on_as_before(tiny):
    spec = learner_spec(tiny(vocab_size=200_000), train=TRAIN, device="cuda", sparse_attention=False)
    expected = train(Learner(spec), [random_groups(0), random_groups(1)])[2]
    learner, used = Learner(spec), {}
    learn(learner, random_groups(0), 1)
    for phase in (Phase.LEARN, Phase.SYNC, Phase.SAMPLE):
        learner.set_phase(phase)
        used[phase] = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    copy = 4 * learner.model.num_parameters()
    assert used[Phase.SYNC][0] - used[Phase.SAMPLE][0] == pytest.approx(copy, rel=0.05)
    assert used[Phase.LEARN][0] - used[Phase.SAMPLE][0] == pytest.approx(4 * copy, rel=0.05)
    assert used[Phase.LEARN][1] - used[Phase.SAMPLE][1] >= 3.8 * copy
    learner.set_phase(Phase.LEARN)
    torch.testing.assert_close(flat(train(learner, [random_groups(1)], 2)[2]), flat(expected), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("term", "options"),
    [
        ("k1-in-reward", {}),
        ("exact", {"lora": {"rank": 4}}),
        ("k3-as-loss", {"prefix_tree": False}),
        pytest.param("k3-as-loss", {"compile": True}, marks=pytest.mark.slow),
    ],
)
def test_two_ranks_over_nccl_give_the_gradients_and_weights_of_one(ranks, tiny, term, options):
    spec = learner_spec(tiny(), {"kl": {"term": term}}, TRAIN, device=DEVICE, sparse_attention=False, **options)
    compare(ranks, 2, spec, [random_groups(1, prompts=3, size=7), random_groups(2, prompts=1, size=3)])


def test_two_ranks_in_bfloat16_with_sparse_attention(ranks, tiny):
    spec = learner_spec(tiny(), device=DEVICE, dtype="bfloat16")
    ranks.build(spec)
    metrics, gradients, _ = ranks.run(train, LONG[1:2])
    assert metrics[0]["kl/mean"] < 1e-6
    assert_same_gradient(gradients[0], train(Learner(learner_spec(tiny())), LONG[1:2])[1][0], 0.1)


def test_a_checkpoint_of_two_gpu_ranks_resumes_on_a_cpu(ranks, tiny, tmp_path):
    spec = learner_spec(tiny(), train=TRAIN, sparse_attention=False)
    ranks.build(replace(spec, device=DEVICE))
    saved = ranks.run(train, [random_groups(0)])[2]
    for phase in (Phase.SAMPLE, Phase.LEARN):
        ranks.run(Learner.set_phase, phase)
    ranks.run(Learner.save, str(tmp_path))
    (alone := Learner(spec)).load(str(tmp_path), 1)
    assert_same_run(train(alone, [random_groups(1)], 2), ranks.run(train, [random_groups(1)], 2), flat(saved), 1e-3)


@pytest.mark.needs_cuda
def test_weights_reach_another_process_by_cuda_ipc(ranks, tiny):
    folder, sync = (
        tiny(tie_word_embeddings=True),
        {"transport": "cuda-ipc", "bucket_bytes": 1, "on_disk_names": False},
    )
    ranks.build(learner_spec(folder, device="cuda", dtype="bfloat16", sync=sync, sparse_attention=False))
    ranks.run(drift_apart)
    engine = TransformersEngine(EngineSpec(str(folder), "bfloat16", "cuda", 32, 1))
    before = flat(engine.model.state_dict()).cpu()
    engine.begin_weights()
    for number in range(4):  # the embeddings with the head, two layers, and the last norm
        engine.receive_weights(ranks.run(pack, number))
    engine.finish_weights(1)
    assert torch.equal(
        flat(engine.model.state_dict()).cpu(), flat(ranks.run(exported)).bfloat16()
    )  # norms travel in float32
    assert not torch.equal(flat(engine.model.state_dict()).cpu(), before)
