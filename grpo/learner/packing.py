"""Packing trajectories into prefix trees, so that a prefix that several share is computed once.

A *choice* is a token that was sampled, and a tree's *members* are the trajectories in it. A batch is cut into trees
within a budget of tokens, and each micro-batch gives one tree to each rank. An episode's branches are never parted,
as its ratio and its KL need all its tokens in one loss.
"""

import functools
import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grpo.config.training import LearnerSettings
from grpo.types import Branch, Trajectory
from rollout_workers.types import Image, Ints, KeptSets

# Groups are divided among ranks only if that shrinks the trees below this fraction of their size. A divided group's
# prompt is computed twice, and a KL penalty in its reward needs one more pass.
DIVIDE_BELOW = 0.85
# The default budgets for episodes of several turns. Under those for samples, few episodes would share a tree, and
# their prompt would be computed again for each.
EPISODE_BUDGET = {"cpu": 4096, "cuda": 8192}
# A CPU multiplies faster with more rows, up to the second of these. A layer keeps 13 to 21 times its input for the
# backward pass, so the states below stand for about 2 GiB.
CPU_BUDGETS, CPU_KEPT_STATES = (512, 1536), 2**25
# In a short pass of a small model, a GPU waits for Python. So a pass is as long as keeps the layers' inputs, which
# activation checkpointing saves in float32, within 2 GiB.
GPU_BUDGETS, GPU_KEPT_STATES = (4096, 8192, 16384), 2**29
# A prefix that all trees share gets a pass of its own from this many tokens on. A shorter one is cheaper to repeat.
MIN_SHARED_PREFIX = {"cpu": 64, "cuda": 256}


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
    rows: int  # 1, unless the N tokens are an episode's branches as rows of equal width
    needs_tree_mask: bool
    kept: Tensor | None = None  # [M, K] the tokens that each choice was made among: itself, the others, then −1
    images: tuple[Image, ...] = ()  # in order, at their places among the N tokens

    @property
    def is_dummy(self) -> bool:
        return self is _DUMMY_PACK

    def visibility(self, device: torch.device) -> Tensor:
        """Returns [N, N]: whether the row's token attends to the column's, which must be itself or an ancestor."""
        index = torch.arange(len(self.token_ids), device=device)
        return (index <= index[:, None]) & (index[:, None] < self.subtree_ends.to(device))


@dataclass(frozen=True)
class MicroBatch:
    """One pass of all the ranks. An idle rank runs a dummy pack, as it must take part in the collectives."""

    members_by_rank: list[list[int]]  # the indices of each rank's trajectories, without the idle ranks
    own: list[int]  # this rank's
    as_tree: bool = True
    has_gradient: bool = True

    @property
    def members(self) -> list[int]:
        return [member for members in self.members_by_rank for member in members]

    @property
    def is_idle(self) -> bool:
        return not self.own

    def pack(self, trajectories: Sequence[Trajectory]) -> Pack:
        """It is built anew for each pass, as a pack takes 40 bytes a token."""
        return _DUMMY_PACK if self.is_idle else build_pack(trajectories, self.own, self.as_tree)


def token_budget(settings: LearnerSettings, device: str, group_tokens: int, turns: int, sparse_model: Any) -> int:
    """The most tokens in a tree. A group samples up to `group_tokens` in a turn, and has up to `turns` of them.

    `sparse_model` is the model's config, or None if its attention needs memory for every pair of tokens.
    """
    if settings.micro_batch_tokens:
        return settings.micro_batch_tokens
    if device == "cpu" and turns > 1:
        return EPISODE_BUDGET[device]
    if device == "cpu":  # at least a whole group, and half as much again for its prompt
        fitting = CPU_KEPT_STATES // _states_per_token(sparse_model) if sparse_model else 0
        return min(max(CPU_BUDGETS[0], group_tokens * 3 // 2, fitting), CPU_BUDGETS[1])
    least = EPISODE_BUDGET[device] if turns > 1 else GPU_BUDGETS[0]
    if not (sparse_model and settings.recomputes(device)):
        return least
    fitting = GPU_KEPT_STATES // _states_per_token(sparse_model)
    return max([least, *(budget for budget in GPU_BUDGETS if budget <= fitting)])


def _states_per_token(config: Any) -> int:
    return config.hidden_size * config.num_hidden_layers


def plan_micro_batches(
    trajectories: Sequence[Trajectory], groups: Sequence[Sequence[int]], budget: int | None, rank: int, ranks: int
) -> list[MicroBatch]:
    """Every rank makes the same plan, from the samples' openings alone. Without a budget, each sample goes alone.

    An episode that was lost before its first turn has no tokens, and is in no micro-batch.
    """
    groups = [members for group in groups if (members := [m for m in group if trajectories[m].length])]
    if budget:
        trees = plan_trees(trajectories, groups, budget, ranks)
    else:
        trees = [[member] for group in groups for member in group]
        if ranks > 1:
            trees.sort(key=lambda tree: -sum(branch.input_length for branch in trajectories[tree[0]].branches))
    passes = (trees[first : first + ranks] for first in range(0, len(trees), ranks))
    return [MicroBatch(by_rank, by_rank[rank] if rank < len(by_rank) else [], bool(budget)) for by_rank in passes]


def plan_trees(
    trajectories: Sequence[Trajectory], groups: Iterable[Sequence[int]], budget: int, ranks: int = 1
) -> list[list[int]]:
    """Returns the members of trees of at most `budget` tokens. A longer sample gets a tree of its own.

    A group stays in one tree where it can. Ranks wait for each other at every layer, so for several ranks the trees
    are sorted by size, and balanced: they get the smallest size limit that adds no micro-batch.
    """
    by_inputs = _by_inputs(trajectories)
    ordered = sorted((sorted(group, key=by_inputs) for group in groups), key=lambda group: by_inputs(group[0]))

    @functools.cache
    def new_tokens(before: int | None, member: int) -> int:
        """Of episodes, only the first branches are compared. They hold the prompt, which is most of what is shared."""
        shared = 0 if before is None else _shared_length(trajectories[before], trajectories[member])
        return _tree_size(trajectories[member]) - shared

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


def shared_prefix(trajectories: Sequence[Trajectory], micro_batches: Sequence[MicroBatch], at_least: int) -> Tensor:
    """The tokens that all these trees begin with, before any image or choice, if they are worth a pass."""
    if len(micro_batches) < 2 or not all(each.as_tree for each in micro_batches):
        return _NO_TOKENS
    branches = [branch for each in micro_batches for member in each.members for branch in trajectories[member].branches]
    length = branches[0].input_length
    for branch in branches:
        length = min(length, _shared_length(branches[0], branch), int(branch.sampled_positions[0]) - 1)
        length = min(length, branch.images[0].start) if branch.images else length
        if length < at_least:
            return _NO_TOKENS
    return torch.from_numpy(branches[0].tokens(0, length).astype(np.int64))


def build_pack(trajectories: Sequence[Trajectory], members: Iterable[int], as_tree: bool = True) -> Pack:
    members = sorted(members, key=_by_inputs(trajectories))
    packed = [trajectories[member] for member in members]
    branches = [branch for trajectory in packed for branch in trajectory.branches]
    token_ids, positions, ends, predictors = (_tree if as_tree else _rows)(branches)
    choices = [branch.token_ids[_as_array(branch.sampled_positions)] for branch in branches]
    return Pack(
        members=members,
        token_ids=torch.from_numpy(token_ids),
        positions=torch.from_numpy(positions),
        subtree_ends=torch.from_numpy(ends),
        predictors=torch.from_numpy(predictors),
        choices=torch.from_numpy(np.concatenate(choices, dtype=np.int64)),
        lengths=[trajectory.length for trajectory in packed],
        rows=1 if as_tree else len(branches),
        needs_tree_mask=as_tree and len(branches) > 1,
        kept=_padded([trajectory.kept for trajectory in packed]) if packed[0].kept else None,
        images=_placed_images(branches, as_tree),
    )


def _tree(branches: Sequence[Branch]) -> tuple[np.ndarray, ...]:
    """Returns a pack's token ids, positions, subtree ends and predictors."""
    order = _shared_in_order(branches)
    size = sum(branches[number].input_length - shared for number, shared in order)
    token_ids, positions, ends = (np.empty(size, np.int64) for _ in range(3))
    predictors = {}
    path, end = np.empty(0, np.int64), 0  # the nodes of the latest branch, and the size of the tree so far
    for number, shared in order:
        branch = branches[number]
        start, end = end, end + branch.input_length - shared
        token_ids[start:end] = branch.tokens(shared, branch.input_length)
        positions[start:end] = np.arange(shared, branch.input_length)
        path = np.concatenate([path[:shared], np.arange(start, end)])
        ends[path] = end
        predictors[number] = path[_as_array(branch.sampled_positions) - 1]
    return token_ids, positions, ends, np.concatenate([predictors[number] for number in range(len(branches))])


def _rows(branches: Sequence[Branch]) -> tuple[np.ndarray, ...]:
    """`_tree` for a model that cannot take one. Each branch is a row, padded at its end, which no earlier token sees.

    So an episode takes one forward pass however often it forks, and FSDP's ranks all make the same number.
    """
    width = max(branch.input_length for branch in branches)
    token_ids, predictors = np.zeros((len(branches), width), np.int64), []
    for row, branch in enumerate(branches):
        token_ids[row, : branch.input_length] = branch.tokens(0, branch.input_length)
        predictors.append(row * width + _as_array(branch.sampled_positions) - 1)
    rows, positions = np.divmod(np.arange(token_ids.size), width)
    return token_ids.ravel(), positions, (rows + 1) * width, np.concatenate(predictors, dtype=np.int64)


def _placed_images(branches: Sequence[Branch], as_tree: bool) -> tuple[Image, ...]:
    """A tree never forks within an image, so each has adjacent nodes."""
    if not any(branch.images for branch in branches):
        return ()
    placed, end, width = [], 0, max(branch.input_length for branch in branches)
    for number, shared in _shared_in_order(branches) if as_tree else ((row, 0) for row in range(len(branches))):
        branch, shift = branches[number], end - shared
        new = (image for image in branch.images if shared <= image.start < branch.input_length)
        placed += [replace(image, start=image.start + shift, stop=image.stop + shift) for image in new]
        end += branch.input_length - shared if as_tree else width
    return tuple(placed)


def _shared_in_order(branches: Sequence[Branch]) -> list[tuple[int, int]]:
    """The branches' indices in depth-first order, each with the number of its tokens that those before it hold."""
    # In sorted order, a sequence shares with the tree so far exactly what it shares with the one before it.
    order = sorted(range(len(branches)), key=_by_inputs(branches))
    return [(order[0], 0), *((b, _shared_length(branches[a], branches[b])) for a, b in pairwise(order))]


def _tree_size(trajectory: Trajectory) -> int:
    branches = trajectory.branches
    return sum(branches[number].input_length - shared for number, shared in _shared_in_order(branches))


def _padded(kept: Sequence[KeptSets]) -> Tensor:
    sizes = np.concatenate([sets.sizes for sets in kept])
    table = np.full((len(sizes), sizes.max()), -1, np.int32)
    table[np.arange(sizes.max()) < sizes[:, None]] = np.concatenate([sets.ids for sets in kept])
    return torch.from_numpy(table)


def _as_array(positions: range | Ints) -> Ints:
    """By itself numpy would go through a range one Python integer at a time."""
    if isinstance(positions, range):
        return np.arange(positions.start, positions.stop, positions.step, dtype=np.int32)
    return positions


def _by_inputs(branches: Sequence[Branch]) -> Callable[[int], Any]:
    """A key that sorts indices by the tokens and images that the model reads, as tuples of them would be sorted."""

    def compare(first: int, second: int) -> int:
        a, b = branches[first], branches[second]
        shared = _shared_length(a, b)
        if shared in (a.input_length, b.input_length):
            return a.input_length - b.input_length
        ours, theirs = (
            (int(each.tokens(shared, shared + 1)[0]), [image.digest for image in each.images]) for each in (a, b)
        )
        return -1 if ours < theirs else 1

    return functools.cmp_to_key(compare)


def _shared_length(a: Branch, b: Branch) -> int:
    """The length of their inputs' common prefix. Samples soon differ, so it compares stretches that double in size."""
    start, length = 0, min(a.input_length, b.input_length)
    for ours, theirs in zip(a.images, b.images, strict=False):
        if ours.digest != theirs.digest:
            length = min(length, ours.start)
    while start < length:
        stop = min(2 * start + 256, length)
        differs = a.tokens(start, stop) != b.tokens(start, stop)
        if differs.any():
            return start + int(differs.argmax())
        start = stop
    return length


_NO_TOKENS = torch.zeros(0, dtype=torch.int64, device="cpu")
_DUMMY_PACK = build_pack([Trajectory((0, 0), (1,), (0.0,))], [0])
