"""The two sparse masks against the dense one."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention.flex_attention import create_mask

from grpo.learner import attention, policy
from grpo.learner.attention import BLOCK, block_mask, path_mask, query_chunk_size
from grpo.learner.packing import build_pack
from tests.support.learning import assert_same_gradient, learn, long_groups, make_learner, record_gradients


def tree(seed, prompts, size, prompt_length, longest):
    trajectories = [t for group in long_groups(seed, prompts, size, prompt_length, longest) for t in group.trajectories]
    return build_pack(trajectories, range(len(trajectories)))


def listed(counts, indices):
    """[blocks, blocks]: which of them the kernel is told to visit."""
    taken = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
    return torch.zeros_like(taken).scatter_(1, indices[0, 0].long(), taken)


@settings(max_examples=40)
@given(
    seed=st.integers(),
    prompts=st.integers(1, 3),
    size=st.integers(1, 4),
    prompt_length=st.sampled_from([1, 60, 127, 128, 129, 300]),
    longest=st.sampled_from([1, 2, 100, 280]),
)
def test_the_kernel_sees_the_dense_mask_and_visits_no_empty_block(seed, prompts, size, prompt_length, longest):
    pack = tree(seed, prompts, size, prompt_length, longest)
    length, dense, mask = len(pack.token_ids), pack.visibility("cpu"), block_mask(pack, "cpu")
    partial, full = listed(mask.kv_num_blocks, mask.kv_indices), listed(mask.full_kv_num_blocks, mask.full_kv_indices)

    def by_token(blocks):
        return blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:length, :length]

    asked = create_mask(mask.mask_mod, 1, 1, length, length, "cpu")[0, 0]
    assert torch.equal(by_token(full) | (by_token(partial) & asked), dense)
    padded = torch.nn.functional.pad(dense, (0, -length % BLOCK) * 2)
    used = padded.view(len(full), BLOCK, len(full), BLOCK).any(3).any(1)
    assert torch.equal(partial.int() + full.int(), used.int())
    assert torch.equal(listed(mask.q_num_blocks, mask.q_indices), partial.T)  # for the backward pass


def test_the_blocks_to_visit_grow_with_the_tree_and_not_with_its_square():
    def visits(prompts):
        mask = block_mask(tree(0, prompts, 8, 200, 400), "cpu")
        return int(mask.kv_num_blocks.sum() + mask.full_kv_num_blocks.sum()) / mask.seq_lengths[0]

    assert visits(16) == pytest.approx(visits(2), rel=0.25)


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("architecture", ["qwen3", "granite"])  # the latter has a scale of its own
@torch.no_grad()
def test_a_model_gives_the_same_logprobs_under_either_mask(tiny, monkeypatch, architecture):
    learner, pack = make_learner(tiny(architecture)), tree(0, 2, 6, 70, 170)
    dense = make_learner(tiny(architecture), sparse_attention=False).policy.forward(pack, 170).logprobs
    monkeypatch.setattr(policy, "tree_masks", lambda *_: {"attention_mask": block_mask(pack, "cpu")})
    torch.testing.assert_close(learner.policy.forward(pack, 170).logprobs, dense, atol=1e-4, rtol=0)


@settings(max_examples=40)
@given(
    seed=st.integers(),
    prompts=st.integers(1, 3),
    size=st.integers(1, 4),
    prompt_length=st.sampled_from([1, 31, 32, 33, 200]),
    longest=st.sampled_from([1, 2, 40, 280]),
)
def test_query_chunks_and_their_paths_see_the_dense_mask(seed, prompts, size, prompt_length, longest):
    pack = tree(seed, prompts, size, prompt_length, longest)
    (keys, bias), length = path_mask(pack, torch.float32), len(pack.token_ids)
    columns = keys.repeat_interleave(query_chunk_size(pack), 0)[:length]
    seen = torch.zeros(length, length).scatter_add_(1, columns, (bias.flatten(0, 2)[:length] == 0).float())
    assert torch.equal(seen, pack.visibility("cpu").float())
    assert keys.shape[1] <= 3 * query_chunk_size(pack)


@pytest.mark.parametrize("architecture", ["qwen3", "granite", "gpt2"])
def test_a_large_tree_on_a_cpu_gives_the_gradient_of_single_samples(tiny, monkeypatch, architecture):
    folder, seen = tiny(architecture), []
    for options in ({"micro_batch_tokens": 2000}, {"prefix_tree": False}):
        seen.append(record_gradients(learner := make_learner(folder, **options)))
        assert learner.no_packing_reason() is None
        monkeypatch.setattr(attention, "dense_mask", None)  # which only the trial at the start may use
        learn(learner, long_groups(0, 3, 6, 40, 70), 1)
    assert_same_gradient(seen[0][0], seen[1][0])
