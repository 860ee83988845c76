"""Both engines, each in real Ray actors, against the naive log-probs."""

import collections
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from grpo.config.sections import ModelSettings
from grpo.data.prompts import Prompt
from grpo.preflight.model_files import ModelFiles
from grpo.sync.pool import PoolCache, PoolSpec
from grpo.types import Trajectory
from rollout_workers.transformers_engine import TransformersEngine
from rollout_workers.types import EngineSpec, Request, Sampling
from rollout_workers.vllm_engine import kv_cache_bytes
from tests.support import naive
from tests.support.processes import actor_options
from tests.support.rollouts import PLAIN, generate, sampler_on
from tests.support.runs import needs_vllm
from tests.support.tiny import END, EOS, TOKENS, make_model

PROMPT = (1, *range(5, 45))


@pytest.fixture(scope="module", params=[pytest.param("vllm", marks=needs_vllm), "transformers"])
def pool(request, warm_processes, tiny, tmp_path_factory):
    spec = EngineSpec(str(tiny()), "float32", "cpu", max_length=96, concurrency=48, needs_tokenizer=True)
    options = actor_options(tmp_path_factory.mktemp("logs"))
    with PoolCache().open(PoolSpec(request.param, spec, 2, options.resources), options) as pool:
        pool.wait_until_started()
        yield pool


@pytest.fixture(scope="module")
def model(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny()).requires_grad_(False)


def assert_true_logprobs(model, prompt, samples, temperature):
    for sample in samples:
        expected = naive.logprobs(model, Trajectory.from_sample(prompt, sample), temperature)
        assert sample.logprobs.tolist() == pytest.approx(expected.tolist(), abs=2e-4 / min(temperature, 1))


@pytest.mark.parametrize("temperature", [0.01, 0.6, 1.0, 2.0])
def test_logprobs_are_the_models_at_the_sampling_temperature(pool, model, temperature):
    prompts = [PROMPT, PROMPT[:3], PROMPT[:20]]
    groups = generate(pool, [Request(prompt, 5) for prompt in prompts], Sampling(5, 12, temperature, (EOS, END)))
    for prompt, group in zip(prompts, groups, strict=True):
        assert len(group) == 5
        assert_true_logprobs(model, prompt, group, temperature)


def test_tokens_follow_the_whole_distribution_not_the_checkpoints_defaults(pool, model):
    (group,) = generate(pool, [Request(PROMPT, 0)], Sampling(2000, 1, 1.0))
    counts = collections.Counter(sample.token_ids[0] for sample in group)
    expected = 2000 * naive.distributions(model, PROMPT)[-1].exp()
    chi_square = sum((counts[token] - mean) ** 2 / mean for token, mean in enumerate(expected.tolist()))
    assert chi_square < 114  # the 99.99th percentile, with 63 degrees of freedom


def test_every_stop_token_ends_a_sample_and_stays_in_it(pool, tiny):
    stops = ModelFiles(ModelSettings(name=str(tiny())), "name", None).stop_token_ids(["z"])
    assert stops == (EOS, END, 30)
    (group,) = generate(pool, [Request(PROMPT, 0)], Sampling(96, 20, 2.0, stops))
    assert {sample.token_ids[-1] for sample in group if sample.finish_reason == "stop"} == set(stops)
    assert not any(set(sample.token_ids[:-1]) & set(stops) for sample in group)
    cut = [sample for sample in group if sample.finish_reason == "length"]
    assert {(len(sample.token_ids), sample.token_ids[-1] in stops) for sample in cut} == {(20, False)}


def test_samples_differ_between_members_workers_steps_and_run_seeds_and_can_be_repeated(pool):
    def tokens(*seed_key):
        with sampler_on(pool) as sampler:
            groups = sampler.draw([Prompt(PLAIN, PROMPT)] * 4, Sampling(4, 12, 1.5), seed_key)
        return [tuple(rollout.token_ids) for group in groups for rollout in group.rollouts]

    drawn = [tokens(seed, "train", step) for seed in (0, 1) for step in (1, 2)]
    assert len({sample for samples in drawn for sample in samples}) == 4 * 4 * 4
    assert tokens(0, "train", 1) == drawn[0]


def test_a_request_gives_the_same_samples_on_any_worker(pool):
    first, second = generate(pool, [Request(PROMPT, 9)] * 2, Sampling(4, 12, 1.0))
    assert [tuple(sample.token_ids) for sample in first] == [tuple(sample.token_ids) for sample in second]


def test_prompts_that_overflow_a_step_give_the_samples_that_they_give_in_small_batches(pool):
    """vLLM reads 4,096 tokens in a step on a CPU, and splits the prompt that crosses that line."""
    requests = [Request(tuple(random.Random(n).choices(range(5, 64), k=90)), n) for n in range(96)]
    together = generate(pool, requests, Sampling(1, 4, 1.0))
    apart = [group for half in (requests[:48], requests[48:]) for group in generate(pool, half, Sampling(1, 4, 1.0))]
    assert [tuple(group[0].token_ids) for group in together] == [tuple(group[0].token_ids) for group in apart]


def test_evaluation_can_be_greedy_or_truncated(pool, model):
    probabilities, ranked = naive.distributions(model, PROMPT)[-1].exp().sort(descending=True)
    nucleus = float(probabilities[:3].sum()) - 1e-3
    for sampling, count in [
        (Sampling(1, 1, 0.0), 1),
        (Sampling(99, 1, 1.0, top_k=2), 2),
        (Sampling(99, 1, 1.0, top_p=nucleus), 3),
    ]:
        (group,) = generate(pool, [Request(PROMPT, 0)], sampling)
        assert {sample.token_ids[0] for sample in group} == set(ranked[:count].tolist())


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (20, 0.8), (256, 0.5)])
def test_a_sample_says_which_tokens_were_kept_and_has_their_renormalised_logprobs(pool, model, top_k, top_p):
    (group,) = generate(pool, [Request(PROMPT, 0)], Sampling(4, 6, 0.8, (), top_p, top_k, returns_kept=True))
    for sample in group:
        table = naive.distributions(model, [*PROMPT, *sample.token_ids], 0.8)[len(PROMPT) - 1 : -1]
        for row, token, logprob, kept in zip(table, sample.token_ids, sample.logprobs, sample.kept, strict=True):
            likeliest = row.topk(min(top_k, len(row)))
            shares = likeliest.values.softmax(0)
            nucleus = likeliest.indices[shares.cumsum(0) - shares < top_p]
            assert (kept[0], sorted(kept)) == (token, sorted(nucleus.tolist()))
            assert logprob == pytest.approx(float(row[token] - row[nucleus].logsumexp(0)), abs=3e-4)


def test_a_stop_string_ends_a_sample_with_the_token_that_completes_it(pool):
    """The same seeds give the same samples without it, to be cut by hand."""
    (free,) = generate(pool, [Request(PROMPT, 0)], Sampling(48, 20, 1.5))
    texts = [[TOKENS[token] for token in sample.token_ids] for sample in free]
    # Across tokens, up to the limit, within the token "ab", a special token, and one that is only in the prompt.
    stops = ("".join(texts[0][3:6]), "".join(texts[1][-3:]), "a", "<end>", "bcdefg")
    (stopped,) = generate(pool, [Request(PROMPT, 0)], Sampling(48, 20, 1.5, stop=stops))
    for whole, pieces, sample in zip(free, texts, stopped, strict=True):
        end = next((n for n in range(1, 21) if any(stop in "".join(pieces[:n]) for stop in stops)), None)
        assert sample.token_ids.tolist() == whole.token_ids[:end].tolist()
        assert sample.finish_reason == ("stop" if end else "length")
        assert len(sample.logprobs) == len(sample.token_ids)
    assert {sample.finish_reason for sample in stopped} == {"stop", "length"}


@pytest.mark.parametrize("architecture", ["gpt2", "mistral", "mamba"])
def test_the_transformers_engine_handles_other_kinds_of_cache(tiny, architecture):
    engine = TransformersEngine(EngineSpec(str(tiny(architecture)), "float32", "cpu", 64, concurrency=8))
    (group,) = engine.generate([Request(PROMPT, 0)], Sampling(12, 10, 2.0, tuple(range(12))))
    assert len({len(sample.token_ids) for sample in group}) > 1
    with torch.no_grad():
        assert_true_logprobs(engine.model, PROMPT, group, 2.0)


def test_the_kv_cache_is_sized_from_the_config():
    config = make_model("qwen3").config
    block = 2 * 2 * 32 * 32 * 4  # keys and values, layers, head size, tokens, bytes

    def blocks(limit=2**40, **settings):
        return kv_cache_bytes(config, EngineSpec("", "float32", "cpu", 70, 10, cache_limit=limit, **settings)) / block

    assert blocks() == 10 * 3 + 2
    assert blocks(limit=7 * block) == 7 + 2
    assert blocks(limit=1) == 3 + 2
    assert blocks(kv_cache_gib=1) == 2**30 / block
