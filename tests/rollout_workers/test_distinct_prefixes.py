"""Real vLLM computes each distinct prefix once, and its samples are those that it would draw one by one."""

import collections
import contextlib
from dataclasses import replace
from importlib.util import find_spec

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from grpo.cluster.actors import Actor
from grpo.types import Trajectory
from rollout_workers.models import auto_class, fix_long_rope
from rollout_workers.types import EngineSpec, Request, Sampling
from tests.support import naive
from tests.support.counting import CountingEngine
from tests.support.processes import actor_options
from tests.support.runs import needs_vllm
from tests.support.tiny import MULTIMODAL
from tests.test_families import FAMILIES

pytestmark = [needs_vllm, pytest.mark.usefixtures("warm_processes")]

LONG = (1, *range(5, 45))
# They part within the first block of the cache and after it, and one is the beginning of another.
PROMPTS = [LONG, (*LONG[:36], 7, 7), (*LONG[:9], 50, 51), LONG[:5], LONG]
REQUESTS = [Request(prompt, 100 * number) for number, prompt in enumerate(PROMPTS)]
COLD = Sampling(6, 30, 0.3)  # so that samples agree for a while
LENGTH = 80


@contextlib.contextmanager
def started(folder, logs, dtype="float32", concurrency=256, **settings):
    actor = Actor("rollout-0", actor_options(logs))
    try:
        actor.build(CountingEngine, EngineSpec(str(folder), dtype, "cpu", LENGTH, concurrency, **settings)).result()
        yield actor
    finally:
        actor.stop()


@pytest.fixture(scope="module")
def model(tiny):
    return AutoModelForCausalLM.from_pretrained(tiny()).requires_grad_(False)


def errors(model, groups, temperature=COLD.temperature):
    pairs = [(prompt, sample) for prompt, group in zip(PROMPTS, groups, strict=True) for sample in group]
    true = [naive.logprobs(model, Trajectory.from_sample(prompt, sample), temperature) for prompt, sample in pairs]
    return (torch.cat(true) - torch.cat([torch.tensor(sample.logprobs) for _, sample in pairs])).abs()


def distinct_rows(groups):
    """A prefix counts once for each pass that has it. The first pass has the prompts."""
    drawing = {
        (step, *prompt, *sample.token_ids[:step])
        for prompt, group in zip(PROMPTS, groups, strict=True)
        for sample in group
        for step in range(len(sample.token_ids))
    }
    within_prompts = {(0, *prompt[: end + 1]) for prompt in PROMPTS for end in range(len(prompt))}
    return {"body": len(drawing | within_prompts), "head": len(drawing)}


def tokens(groups):
    return [sample.token_ids.tolist() for group in groups for sample in group]


class TestWithRoom:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, warm_processes, tiny, tmp_path_factory):
        """It ends with the class, so that the next engine can have its process."""
        with started(tiny(), tmp_path_factory.mktemp("logs")) as actor:
            yield actor

    def test_each_distinct_prefix_is_computed_once_and_gives_the_models_logprobs(self, engine, model):
        groups, rows = engine.call(CountingEngine.counted, REQUESTS, COLD).result()
        assert rows == distinct_rows(groups)
        assert rows["head"] < sum(map(len, tokens(groups))) - 50
        assert errors(model, groups).max() < 1e-3

    def test_a_sample_is_the_one_that_its_seed_gives_alone(self, engine):
        (group,) = engine.call(CountingEngine.generate, [Request(LONG, 40)], Sampling(6, 10, 0.3)).result()
        alone = [engine.call(CountingEngine.generate, [Request(LONG, 40 + n)], Sampling(1, 10, 0.3)) for n in range(6)]
        assert tokens([group]) == [tokens(call.result())[0] for call in alone]

    def test_neighbours_draw_whole_samples_independently_from_the_models_distribution(self, engine, model):
        """With two tokens to choose from twice, there are 4 samples and 16 pairs of them."""

        def choices(*drawn):
            likeliest = naive.distributions(model, [*LONG, *drawn], 2.0)[-1].topk(2)
            return zip(likeliest.indices.tolist(), likeliest.values.softmax(0).tolist(), strict=True)

        chances = {(first, second): p * q for first, p in choices() for second, q in choices(first)}
        drawn = tokens(
            engine.call(CountingEngine.generate, [Request(LONG, 0)], Sampling(800, 2, 2.0, top_k=2)).result()
        )
        counts = collections.Counter((*one, *other) for one, other in zip(drawn[::2], drawn[1::2], strict=True))
        expected = {(*one, *other): 400 * chances[one] * chances[other] for one in chances for other in chances}
        assert counts.keys() <= expected.keys()
        # The 99.99th percentile, with 15 degrees of freedom.
        assert sum((counts[pair] - mean) ** 2 / mean for pair, mean in expected.items()) < 44.3


def test_preemption_split_prompts_and_a_change_of_weights_in_flight(model, tiny, tmp_path):
    """One engine serves for all three, as it takes seconds to start."""
    twelve_blocks = 12 * (2 * 2 * 32 * 32 * 4) / 2**30
    small = {"concurrency": 16, "kv_cache_gib": twelve_blocks, "arguments": {"max_num_batched_tokens": 25}}
    other = tiny(initializer_range=0.2)
    with started(tiny(), tmp_path, **small) as cramped:
        groups, rows = cramped.call(CountingEngine.counted, REQUESTS, COLD).result()
        one = replace(COLD, samples=1)
        alone = [cramped.call(CountingEngine.generate, [Request(LONG, n)], one).result() for n in range(COLD.samples)]
        old, new = cramped.call(CountingEngine.across_an_update, LONG[:9], str(other)).result()
    assert rows["body"] > distinct_rows(groups)["body"]
    assert tokens(groups[:1]) == [tokens(group)[0] for group in alone]
    assert errors(model, groups).max() < 1e-3

    prompt, updated = (*LONG[:9], old.token_ids[0]), AutoModelForCausalLM.from_pretrained(other).requires_grad_(False)
    true = naive.logprobs(updated, Trajectory.from_sample(prompt, new))
    assert new.logprobs.tolist() == pytest.approx(true.tolist(), abs=2e-4)
    assert abs(old.logprobs[1] - new.logprobs[0]) > 0.01  # it goes on from the keys and values that it had


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("family", [*FAMILIES, "gpt2"])
def test_a_family_shares_prefixes_unless_it_has_another_kind_of_attention(tiny, tmp_path, family, dtype):
    is_hybrid = family.startswith(("qwen3_next", "qwen3_5"))
    if (family in MULTIMODAL or family == "qwen3_5_text") and not find_spec("torchvision"):
        pytest.skip("vLLM needs torchvision for this family")
    if is_hybrid and dtype == "float32":
        pytest.skip("vLLM can't on a CPU")
    with started(tiny(family), tmp_path, dtype, 32, kv_cache_gib=0.2, float32_head=dtype == "bfloat16") as engine:
        groups, rows = engine.call(CountingEngine.counted, REQUESTS, COLD).result()
    kind = auto_class(AutoConfig.from_pretrained(tiny(family)))
    model = kind.from_pretrained(tiny(family), attn_implementation="eager").requires_grad_(False)  # for Gemma's caps
    fix_long_rope(model, LENGTH)
    assert errors(model, groups).mean() < (1e-4 if dtype == "float32" else 0.1)
    assert (rows["body"] == distinct_rows(groups)["body"]) == (not is_hybrid and family != "deepseek_v3")


@pytest.mark.slow
def test_ranks_of_tensor_parallelism_share_the_same_prefixes(tiny, tmp_path, model):
    with started(tiny(), tmp_path, concurrency=32, tensor_parallel=2) as engine:
        groups, rows = engine.call(CountingEngine.counted, REQUESTS, COLD).result()
    assert rows == distinct_rows(groups)
    assert errors(model, groups).max() < 1e-3
