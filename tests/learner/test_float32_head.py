"""`model.float32_head` in the learner and in the engines, against a product in float64."""

from dataclasses import replace

import pytest
import torch

from grpo.learner.packing import build_pack
from grpo.sync.pool import PoolCache, PoolSpec
from rollout_workers.types import EngineSpec, Request, Sampling
from tests.support.learning import (
    MAX_NEW_TOKENS,
    assert_same_gradient,
    build_learner,
    learn,
    learner_spec,
    random_groups,
    record_gradients,
)
from tests.support.processes import actor_options
from tests.support.rollouts import generate
from tests.support.runs import needs_vllm


@pytest.mark.parametrize("in_tiles", [True, False])
def test_the_learner_rounds_the_heads_inputs_and_not_its_logits(tiny, in_tiles):
    errors, gradients, groups = [], [], random_groups(0)
    pack = build_pack(groups[0].trajectories, [0])
    for float32_head in (True, False):
        spec = learner_spec(tiny(), {"entropy_bonus": 0.0 if in_tiles else 0.1}, dtype="bfloat16")
        learner = build_learner(replace(spec, float32_head=float32_head))
        learner.model.lm_head.weight.data.mul_(1.001)  # so that it is not a bfloat16 number
        hidden, weight = learner.policy.hidden_states(pack)[pack.predictors], learner.model.lm_head.weight
        table = (hidden.bfloat16().double() @ weight.bfloat16().double().T).log_softmax(-1).detach()
        found = learner.policy.forward(pack, MAX_NEW_TOKENS, entropy_gradient=not in_tiles).logprobs.detach()
        errors.append((found[0, : len(table)] - table[range(len(table)), pack.choices]).abs().max())
        gradients.append(record_gradients(learner))
        assert learn(learner, groups, 1)["kl/mean"] < 1e-4
    assert errors[0] < 1e-5 < 1e-4 < errors[1]
    assert_same_gradient(gradients[0][0], gradients[1][0], 0.05)


@pytest.mark.slow
@pytest.mark.parametrize("engine", [pytest.param("vllm", marks=needs_vllm), "transformers"])
@pytest.mark.parametrize("float32_head", [True, False])
def test_an_engines_logits_are_bfloat16_numbers_only_without_it(warm_processes, tiny, tmp_path, engine, float32_head):
    """Two bfloat16 logits that are not tiny differ by a multiple of 2^-12, and so do their log-probs."""
    spec = EngineSpec(str(tiny()), "bfloat16", "cpu", max_length=32, concurrency=1, float32_head=float32_head)
    options = actor_options(tmp_path)
    with PoolCache().open(PoolSpec(engine, spec, 1, options.resources), options) as pool:
        pool.wait_until_started()
        (group,) = generate(pool, [Request((1, 5, 6), 0)], Sampling(64, 1, 1.0, top_k=8))
    logprobs = torch.tensor([float(sample.logprobs[0]) for sample in group], dtype=torch.float64).unique()
    steps = (logprobs - logprobs[0]) * 2**12
    assert len(steps) > 3
    assert ((steps - steps.round()).abs().max() > 0.1) == float32_head
