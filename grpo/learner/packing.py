"""MERGED: Dealing a batch's micro-batches out to the ranks, which must all make the same passes.

Packing trajectories into prefix trees, so that a token that several share is computed once.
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

WORTH_DIVIDING = 0.85  # a divided group's prompt is computed twice, and a penalty in its reward needs a further pass


@dataclass(frozen=True)
class Pack:
    """One micro-batch: a prefix tree of N tokens in depth-first order, and the M choices that it predicts."""

    members: list[int]  # which trajectories
    token_ids: Tensor  # [N]
    positions: Tensor  # [N] a token's depth, which is its position in each trajectory that holds it
    subtree_ends: Tensor  # [N] the descendants of token i are i + 1 … subtree_ends[i] − 1
    predictors: Tensor  # [M] for each choice, the token before it; member by member
    choices: Tensor  # [M] the chosen token's id
    lengths: list[int]  # each member's number of choices
    kept: Tensor | None = None  # [M, K] the tokens that each choice was made among: itself, the others, then −1

    def visibility(self, device: torch.device) -> Tensor:
        """[N, N]: whether the row's token may attend to the column's, which is itself or an ancestor."""
        index = torch.arange(len(self.token_ids), device=device)
        return (index <= index[:, None]) & (index[:, None] < self.subtree_ends.to(device))


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def build_pack(trajectories: Sequence[Trajectory], members: Iterable[int]) -> Pack:
    # In sorted order, a sequence shares with the tree so far just what it shares with the one before it.
    members = sorted(members, key=lambda member: trajectories[member].inputs)
    token_ids: list[int] = []
    positions: list[int] = []
    ends: list[int] = []
    predictors: list[int] = []
    path: list[int] = []  # the nodes of the latest sequence
    previous: tuple[int, ...] = ()
    for member in members:
        inputs = trajectories[member].inputs
        shared = shared_length(previous, inputs)
        fresh = len(inputs) - shared
        path[shared:] = range(len(token_ids), len(token_ids) + fresh)
        token_ids += inputs[shared:]
        positions += range(shared, len(inputs))
        ends += [0] * fresh
        for node in path:
            ends[node] = len(token_ids)
        predictors += [path[position - 1] for position in trajectories[member].chosen]
        previous = inputs
    packed = [trajectories[member] for member in members]
    choices = [trajectory.token_ids[position] for trajectory in packed for position in trajectory.chosen]
    kept = [torch.tensor(tokens, dtype=torch.int32) for trajectory in packed for tokens in trajectory.kept]
    return Pack(
        members=members,
        token_ids=torch.tensor(token_ids),
        positions=torch.tensor(positions),
        subtree_ends=torch.tensor(ends),
        predictors=torch.tensor(predictors),
        choices=torch.tensor(choices),
        lengths=[len(trajectory.chosen) for trajectory in packed],
        kept=pad_sequence(kept, batch_first=True, padding_value=-1) if kept else None,
    )


def plan_trees(
    trajectories: Sequence[Trajectory], groups: Iterable[Sequence[int]], budget: int, ranks: int = 1
) -> list[list[int]]:
    """The members of trees of at most `budget` tokens. A sample is never divided, nor a group without need.

    Ranks wait for each other at every layer. So for several, the trees are as small as they can be without taking
    another round, and in order of size.
    """
    inputs = [trajectory.inputs for trajectory in trajectories]
    ordered = sorted((sorted(group, key=inputs.__getitem__) for group in groups), key=lambda g: inputs[g[0]])

    @functools.cache
    def fresh(before: int | None, member: int) -> int:
        return len(inputs[member]) - (0 if before is None else shared_length(inputs[before], inputs[member]))

    def added(members: Sequence[int], after: Sequence[int]) -> int:
        """The tokens that `members` add to a tree that ends with `after`. Never too few."""
        return sum(map(fresh, [after[-1] if after else None, *members], members))

    def trees_within(limit: int, whole: bool = True) -> list[list[int]]:
        trees: list[list[int]] = []
        size = 0
        for group in ordered:
            for unit in [group] if whole and added(group, []) <= limit else [[member] for member in group]:
                if not trees or size + added(unit, trees[-1]) > limit:
                    trees.append([])
                    size = 0
                size += added(unit, trees[-1])
                trees[-1] += unit
        return trees

    if ranks == 1:
        return trees_within(budget)
    most = math.ceil(len(trees_within(budget)) / ranks) * ranks

    def least(whole: bool) -> int:
        return bisect_left(range(budget), True, key=lambda limit: len(trees_within(limit, whole)) <= most)

    limit, finer = least(whole=True), least(whole=False)
    trees = trees_within(finer, whole=False) if finer < WORTH_DIVIDING * limit else trees_within(limit)
    return sorted(trees, key=lambda tree: -added(tree, []))


_DUMMY_PACK = build_pack([Trajectory((0, 0), (1,), (0.0,))], [0])


@dataclass(frozen=True)
class MicroBatch:
    """One micro-batch for each rank. A rank without one still takes part in the others' collectives, on a filler."""

    members_by_rank: list[list[int]]  # the trajectories of each rank that has some
    pack: Pack  # this rank's
    is_idle: bool
    has_gradient: bool = True

    @property
    def members(self) -> list[int]:
        return [member for share in self.members_by_rank for member in share]


def plan_micro_batches(
    trajectories: Sequence[Trajectory], groups: Sequence[range], budget: int | None, rank: int, ranks: int
) -> list[MicroBatch]:
    """Without a budget, each sample goes alone."""
    if budget:
        shares = plan_trees(trajectories, groups, budget, ranks)
    else:
        shares = [[member] for group in groups for member in group]
        if ranks > 1:
            shares.sort(key=lambda share: -len(trajectories[share[0]].inputs))
    dealt = [shares[first : first + ranks] for first in range(0, len(shares), ranks)]
    return [
        MicroBatch(hand, build_pack(trajectories, hand[rank]), False)
        if rank < len(hand)
        else MicroBatch(hand, _DUMMY_PACK, True)
        for hand in dealt
    ]
