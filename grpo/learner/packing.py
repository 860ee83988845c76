"""Packing trajectories into prefix trees, so that a prefix that several share is computed once.

A *choice* is a token that was sampled, and a tree's *members* are the trajectories in it. A batch is cut into trees
within a budget of tokens, and each micro-batch gives one tree to each rank.
"""

import functools
import math
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from grpo.types import Trajectory

# Groups are divided among ranks only if that shrinks the trees below this fraction of their size. A divided group's
# prompt is computed twice, and a KL penalty in its reward needs one more pass.
DIVIDE_BELOW = 0.85


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass: a prefix tree of N tokens in depth-first order, and the M choices it predicts."""

    members: list[int]  # the indices of its trajectories
    token_ids: Tensor  # [N]
    positions: Tensor  # [N] a token's depth, which is its position in each trajectory that holds it
    subtree_ends: Tensor  # [N] the descendants of token i are i + 1 … subtree_ends[i] − 1
    predictors: Tensor  # [M] for each sampled token, the index of the token whose logits predict it
    choices: Tensor  # [M] the sampled tokens' ids, member by member
    lengths: list[int]  # each member's number of choices
    kept: Tensor | None = None  # [M, K] the tokens that each choice was made among: itself, the others, then −1

    def visibility(self, device: torch.device) -> Tensor:
        """Returns [N, N]: whether the row's token attends to the column's, which must be itself or an ancestor."""
        index = torch.arange(len(self.token_ids), device=device)
        return (index <= index[:, None]) & (index[:, None] < self.subtree_ends.to(device))


@dataclass(frozen=True)
class MicroBatch:
    """One pass of all the ranks. An idle rank runs a dummy pack, as it must take part in the collectives."""

    members_by_rank: list[list[int]]  # the indices of each rank's trajectories, without the idle ranks
    pack: Pack  # this rank's
    is_idle: bool
    has_gradient: bool = True

    @property
    def members(self) -> list[int]:
        return [member for members in self.members_by_rank for member in members]


def plan_micro_batches(
    trajectories: Sequence[Trajectory], groups: Sequence[range], budget: int | None, rank: int, ranks: int
) -> list[MicroBatch]:
    """Every rank makes the same plan, and builds only its own packs. Without a budget, each sample goes alone."""
    if budget:
        trees = plan_trees(trajectories, groups, budget, ranks)
    else:
        trees = [[member] for group in groups for member in group]
        if ranks > 1:
            trees.sort(key=lambda tree: -len(trajectories[tree[0]].inputs))
    micro_batches = []
    for first in range(0, len(trees), ranks):
        members_by_rank = trees[first : first + ranks]
        is_idle = rank >= len(members_by_rank)
        pack = _DUMMY_PACK if is_idle else build_pack(trajectories, members_by_rank[rank])
        micro_batches.append(MicroBatch(members_by_rank, pack, is_idle))
    return micro_batches


def plan_trees(
    trajectories: Sequence[Trajectory], groups: Iterable[Sequence[int]], budget: int, ranks: int = 1
) -> list[list[int]]:
    """Returns the members of trees of at most `budget` tokens. A longer sample gets a tree of its own.

    A group stays in one tree where it can. Ranks wait for each other at every layer, so for several ranks the trees
    are sorted by size, and balanced: they get the smallest size limit that adds no micro-batch.
    """
    inputs = [trajectory.inputs for trajectory in trajectories]
    ordered = sorted((sorted(group, key=inputs.__getitem__) for group in groups), key=lambda g: inputs[g[0]])

    @functools.cache
    def new_tokens(before: int | None, member: int) -> int:
        return len(inputs[member]) - (0 if before is None else _common_prefix_length(inputs[before], inputs[member]))

    def added_tokens(members: Sequence[int], after: Sequence[int]) -> int:
        """An upper bound on the tokens that `members` add to a tree that ends with `after`."""
        return sum(map(new_tokens, [after[-1] if after else None, *members], members))

    def trees_within(limit: int, keep_groups: bool = True) -> list[list[int]]:
        trees: list[list[int]] = []
        size = 0
        for group in ordered:
            for unit in [group] if keep_groups and added_tokens(group, []) <= limit else [[member] for member in group]:
                if not trees or size + added_tokens(unit, trees[-1]) > limit:
                    trees.append([])
                    size = 0
                size += added_tokens(unit, trees[-1])
                trees[-1] += unit
        return trees

    if ranks == 1:
        return trees_within(budget)
    max_trees = math.ceil(len(trees_within(budget)) / ranks) * ranks

    def smallest_limit(keep_groups: bool) -> int:
        return bisect_left(range(budget), True, key=lambda limit: len(trees_within(limit, keep_groups)) <= max_trees)

    limit, divided_limit = smallest_limit(keep_groups=True), smallest_limit(keep_groups=False)
    divide = divided_limit < DIVIDE_BELOW * limit
    trees = trees_within(divided_limit, keep_groups=False) if divide else trees_within(limit)
    return sorted(trees, key=lambda tree: -added_tokens(tree, []))


def build_pack(trajectories: Sequence[Trajectory], members: Iterable[int]) -> Pack:
    # In sorted order, a sequence shares with the tree so far exactly what it shares with the one before it.
    members = sorted(members, key=lambda member: trajectories[member].inputs)
    token_ids: list[int] = []
    positions: list[int] = []
    ends: list[int] = []
    predictors: list[int] = []
    path: list[int] = []  # the nodes of the latest sequence
    previous: tuple[int, ...] = ()
    for member in members:
        inputs = trajectories[member].inputs
        shared = _common_prefix_length(previous, inputs)
        new_tokens = len(inputs) - shared
        path[shared:] = range(len(token_ids), len(token_ids) + new_tokens)
        token_ids += inputs[shared:]
        positions += range(shared, len(inputs))
        ends += [0] * new_tokens
        for node in path:
            ends[node] = len(token_ids)
        predictors += [path[position - 1] for position in trajectories[member].sampled_positions]
        previous = inputs
    packed = [trajectories[member] for member in members]
    choices = [trajectory.token_ids[position] for trajectory in packed for position in trajectory.sampled_positions]
    kept = [torch.tensor(tokens, dtype=torch.int32) for trajectory in packed for tokens in trajectory.kept]
    return Pack(
        members=members,
        token_ids=torch.tensor(token_ids),
        positions=torch.tensor(positions),
        subtree_ends=torch.tensor(ends),
        predictors=torch.tensor(predictors),
        choices=torch.tensor(choices),
        lengths=[len(trajectory.sampled_positions) for trajectory in packed],
        kept=pad_sequence(kept, batch_first=True, padding_value=-1) if kept else None,
    )


def _common_prefix_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


_DUMMY_PACK = build_pack([Trajectory((0, 0), (1,), (0.0,))], [0])
