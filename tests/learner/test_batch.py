"""What a rank holds of a batch."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from grpo.config.algorithm import AlgorithmSettings
from grpo.learner import batch as batch_module
from grpo.learner.batch import Batch, Table
from grpo.learner.frozen import Scores
from grpo.learner.packing import plan_micro_batches
from grpo.learner.reference import Reference
from grpo.objective.advantages import advantages
from grpo.objective.kl import kl_in_reward
from grpo.objective.loss import PolicyOutputs
from grpo.rollout.batches import compute_advantages
from tests.support.learning import random_groups

pytestmark = pytest.mark.quick


def planned(algorithm, rank=0, ranks=1):
    settings, groups = AlgorithmSettings.model_validate(algorithm), random_groups(0, prompts=4, unscored=0.3)
    batch = Batch(settings, groups, compute_advantages(settings, groups), torch.device("cpu"))
    micro_batches = plan_micro_batches(batch.trajectories, list(map(batch.members_of, batch.groups)), 12, rank, ranks)
    batch.allocate(micro_batches)
    models = SimpleNamespace(spec=SimpleNamespace(algorithm=settings), starting_reference=object, equals_policy=bool)
    (reference := Reference(models)).begin(batch)
    return batch, reference, micro_batches


@pytest.mark.parametrize(("term", "tables"), [("none", 1), ("k3-as-loss", 2), ("exact", 2)])
def test_the_ranks_together_hold_each_token_once_in_each_table_that_the_objective_needs(term, tables):
    holders = [each for rank in range(3) for each in planned({"kl": {"term": term}}, rank, 3)[:2]]
    held = sum(len(table.values) for each in holders for table in vars(each).values() if isinstance(table, Table))
    assert held == tables * sum(len(trajectory.sampler_logprobs) for trajectory in holders[0].trajectories)


@pytest.mark.parametrize("scale", ["group", "batch"])
@pytest.mark.parametrize("level", ["token", "sequence"])
def test_advantages_with_a_kl_penalty_are_those_of_the_whole_padded_batch(monkeypatch, scale, level):
    monkeypatch.setattr(batch_module, "BLOCK_TOKENS", 32)  # two columns at a time
    batch, frozen, micro_batches = planned(
        {"kl": {"term": "k1-in-reward", "level": level, "enters": "before-baseline"}, "scale": scale}
    )
    old, reference = torch.randn(2, 16, batch.width, generator=torch.Generator().manual_seed(0))
    old[:, 3:] *= 5  # so that the largest deviation is not in the first columns
    for micro_batch in micro_batches:
        pack = micro_batch.pack(batch.trajectories)
        rows = old[pack.members]
        frozen.record(pack.members, PolicyOutputs(rows, rows, rows), Scores(reference[pack.members]), rows > 0)
    scored = [reward is not None for group in random_groups(0, prompts=4, unscored=0.3) for reward in group.rewards]
    rows = [
        torch.full([len(each.sampler_logprobs)], flag) for each, flag in zip(batch.trajectories, scored, strict=True)
    ]
    mask = pad_sequence(rows, batch_first=True)
    penalties = 0.3 * kl_in_reward(batch.settings.kl, old, reference, old, mask)
    expected = advantages(batch.settings, *(each.unflatten(0, (4, 4)) for each in (batch.rewards, penalties, mask)))
    found = [frozen.adjust([member], 0.3, batch.targets([member], batch.rewards)).advantages for member in range(16)]
    torch.testing.assert_close(torch.cat(found), expected.flatten(0, 1))
