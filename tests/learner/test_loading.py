"""Reading weights, and cutting them into buckets."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from grpo.learner import loading
from grpo.learner.learner import Learner
from rollout_workers.types import Phase
from tests.support import naive
from tests.support.learning import (
    build_learner,
    exported,
    learn,
    learner_spec,
    make_learner,
    packed_buckets,
    random_groups,
    record_gradients,
)
from tests.support.tiny import make_model


@pytest.mark.parametrize(("architecture", "lora"), [("llama", None), ("qwen3_moe", None), ("qwen3_moe", {"rank": 2})])
def test_a_model_that_is_read_in_parts_trains_and_resumes_as_one_read_whole(tmp_path, monkeypatch, architecture, lora):
    make_model(architecture, num_hidden_layers=11, tie_word_embeddings=True).bfloat16().save_pretrained(tmp_path)
    spec = learner_spec(tmp_path, train={"learning_rate": 1e-3}, lora=lora)
    at_once, second = build_learner(spec), build_learner(spec)
    monkeypatch.setattr(loading, "PART_ELEMENTS", 1)
    model, parts = loading.open_model(str(tmp_path))
    layers = [
        {int(name.split(".")[2]) for name in part if ".layers." in name}
        for part in (loading.loaded_tensors(model), *parts)
    ]
    assert layers == [{0, 1}, {2, 3}, {4, 5}, {6, 7}, {8, 9}, {10}]
    first = Learner(spec)
    assert learn(first, random_groups(1), 1) == learn(at_once, random_groups(1), 1)
    first.save(str(tmp_path / "saved"))
    second.load(str(tmp_path / "saved"), 1)
    assert learn(second, random_groups(2), 2) == learn(at_once, random_groups(2), 2)
    torch.testing.assert_close(exported(second), exported(at_once), atol=0, rtol=0)


@pytest.mark.parametrize(("stored", "declared"), [("bfloat16", "bfloat16"), ("float32", "bfloat16")])
def test_nothing_is_rounded_on_the_way(tmp_path, stored, declared):
    """Gemma scales its embeddings by a constant, which bfloat16 cannot hold at this width."""
    make_model("gemma2", hidden_size=48).to(getattr(torch, stored)).save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"dtype": declared}))
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, attn_implementation="eager")
    sample = random_groups(0)[0].trajectories[0]
    assert make_learner(tmp_path).logprobs([sample])[0] == pytest.approx(
        naive.logprobs(model, sample).tolist(), abs=2e-6
    )


def test_a_bucket_holds_whole_layers_and_a_tied_head_travels_once(tiny):
    folder = tiny("llama", tie_word_embeddings=True, num_hidden_layers=5)
    learner = make_learner(folder, sync={"bucket_bytes": 260_000})  # a layer has 123,392
    buckets = packed_buckets(learner)
    sizes = [sum({id(data): data.nbytes for data in bucket.data}.values()) for bucket in buckets]
    assert (len(sizes), sum(sizes)) == (3, 4 * learner.model.num_parameters())
    assert max(sizes) <= 260_000
    received = {name: tensor for bucket in buckets for name, tensor in bucket.open().items()}
    torch.testing.assert_close(received, AutoModelForCausalLM.from_pretrained(folder).state_dict(), atol=0, rtol=0)


def test_fused_experts_are_sent_and_saved_under_their_checkpoint_names(tiny, tmp_path):
    folder = tiny("qwen3_moe")
    learner, original = make_learner(folder, sync={"bucket_bytes": 1}), load_file(folder / "model.safetensors")
    assert original.keys() != learner.model.state_dict().keys()
    torch.testing.assert_close(exported(learner), original, atol=0, rtol=0)
    learner.save(str(tmp_path))
    torch.testing.assert_close(load_file(tmp_path / "model" / "model.safetensors"), original, atol=0, rtol=0)


def test_activation_checkpointing_keeps_less_and_gives_the_same_gradient(tiny):
    kept, gradients = [], []
    for recompute in (False, True):
        learner, sizes = make_learner(tiny("gpt2", n_layer=4), activation_checkpointing=recompute), []
        gradients.append(record_gradients(learner))
        with torch.autograd.graph.saved_tensors_hooks(lambda t, s=sizes: s.append(t.numel()) or t, lambda t: t):
            learn(learner, random_groups(0), 1)
        kept.append(sum(sizes))
    assert kept[1] < kept[0] / 5
    assert torch.equal(gradients[0][0], gradients[1][0])


def test_each_phase_holds_only_what_it_needs(tiny):
    learner = make_learner(tiny())
    learn(learner, random_groups(0), 1)
    moments = [moment for state in learner.optimizer.state.values() for moment in state.values() if moment.ndim]
    tensors = [*learner.model.parameters(), *learner.reference.policy.model.parameters(), *moments]
    for phase, copies in ((Phase.SYNC, 1), (Phase.SAMPLE, 0), (Phase.SYNC, 1), (Phase.LEARN, 4)):
        learner.set_phase(phase)
        assert sum(t.untyped_storage().nbytes() for t in tensors) == copies * 4 * learner.model.num_parameters()
