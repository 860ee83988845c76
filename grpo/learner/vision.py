"""A pack's images, as the inputs of a model.

The *tower* turns an image's pixels into states, and the *projector* those into *features*, which take the place of the
placeholders' embeddings. Each runs once for a distinct image in a pack. What a frozen part gives is kept, for later
passes and for the reference.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from cachetools import LRUCache
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from grpo.learner.packing import Pack
from rollout_workers.types import Image, Trained
from rollout_workers.vision import FEATURE_CACHE_BYTES, Processor, is_trained, part_of

Kept = LRUCache[str, list[Tensor]]  # by an image's digest


def make_cache() -> Kept:
    return LRUCache(FEATURE_CACHE_BYTES, lambda tensors: sum(tensor.nbytes for tensor in tensors))


def share_frozen_parts(reference: Any, policy: Any, trained: Trained) -> None:
    """Gives the reference the policy's own tensors where the two can never differ."""
    for name, parameter in policy.named_parameters():
        if part_of(name) and not is_trained(name, trained):
            path, _, leaf = name.rpartition(".")
            setattr(reference.get_submodule(path), leaf, parameter)


class Vision:
    def __init__(self, model: Any, processor: Processor, kept: Kept | None) -> None:
        """Models share `kept` if their frozen parts are the policy's. Any other has None."""
        self.base, self.processor, self.family = model.base_model, processor, processor.family
        spec = processor.spec
        self.placeholder, self.banned, self.trained = spec.placeholder, spec.banned, spec.trained
        self.kept = None if self.trained == "all" else kept
        self.tower, self.hidden = getattr(self.base, self.family.tower), model.config.get_text_config().hidden_size
        found = (getattr(self.tower if self.family.has_grid else self.base, name) for name in self.family.projectors)
        self.projectors = [one for each in found for one in (each if isinstance(each, nn.ModuleList) else [each])]
        if any(parameter.requires_grad for parameter in self.tower.parameters()) and self.trained == "all":
            _recompute_activations(self.tower)

    def inputs(self, pack: Pack, skipped: int) -> dict[str, Any]:
        """The model's further arguments, for a pass that leaves out the first `skipped` tokens."""
        distinct = {image.digest: image for image in pack.images}
        by_digest = {digest: self._features(image) for digest, image in distinct.items()}
        rows, is_placeholder = [by_digest[image.digest] for image in pack.images], pack.token_ids == self.placeholder
        if (found := sum(map(len, rows))) != int(is_placeholder.sum()):
            raise ValueError(f"the images give {found} features, for {int(is_placeholder.sum())} placeholders")
        features, *deeper = torch.cat(rows).split(self.hidden, dim=1)  # Qwen3-VL adds more to its first layers
        encoded = SimpleNamespace(pooler_output=features, deepstack_features=[(each,) for each in deeper])
        inputs: dict[str, Any] = {"mm_encoder_outputs": {"image": encoded}}
        if self.family.has_grid:
            encoded.pooler_output = (features,)
            inputs["position_ids"] = self._positions(pack)[:, skipped:].view(3, pack.rows, -1).to(features.device)
        if self.family.sees_ahead and not (pack.needs_tree_mask or skipped):
            inputs["token_type_ids"] = is_placeholder.view(pack.rows, -1).long().to(features.device)
        return inputs

    def spans(self, pack: Pack) -> Tensor | None:
        """[N]: where an image's tokens see each other, a number for each run of placeholders, and elsewhere 0."""
        if not (self.family.sees_ahead and pack.images):
            return None
        is_placeholder = pack.token_ids == self.placeholder
        return (~is_placeholder).cumsum(0).add(1) * is_placeholder

    def _positions(self, pack: Pack) -> Tensor:
        """[3, N]. An image's tokens count rows and columns, and the text after it goes on from the larger count."""
        positions, merge = pack.positions.repeat(3, 1), self.tower.spatial_merge_size
        for image in pack.images:
            first, grid = int(positions[0, image.start]), self.processor.grid(image.size)
            positions[:, image.start : image.stop] = self.base.get_vision_position_ids(first, grid, 1, merge)
            saved = image.stop - image.start - int(grid[1:].max()) // merge
            positions[:, image.stop : int(pack.subtree_ends[image.start])] -= saved
        return positions

    def _features(self, image: Image) -> Tensor:
        """[placeholders, width]"""
        if self.kept is None:
            return self._project(self._states(image))
        if image.features is not None:
            return torch.tensor(image.features, device=self.base.device)
        if (found := self.kept.get(image.digest)) is None:
            found = self._states(image)
            found = [self._project(found)] if self.trained == "none" else found
            with contextlib.suppress(ValueError):  # it is larger than the whole cache
                self.kept[image.digest] = found
        return found[0] if self.trained == "none" else self._project(found)

    def _states(self, image: Image) -> list[Tensor]:
        """Each projector's input. Qwen's tower calls them itself, and reorders their rows, so they are bypassed."""
        pixels = {name: tensor.to(self.base.device) for name, tensor in self.processor.pixels(image).items()}
        with self._projectors_bypassed():
            found = self.base.get_image_features(**pixels, return_dict=True)
        if not self.family.has_grid:
            return [found.pooler_output]
        by_projector = [found.pooler_output, *(getattr(found, "deepstack_features", None) or [])]
        return [rows.reshape(-1, self.tower.config.hidden_size) for (rows,) in by_projector]

    def _project(self, states: list[Tensor]) -> Tensor:
        pairs = zip(self.projectors, states, strict=True)
        return torch.cat([projector(each).reshape(-1, self.hidden) for projector, each in pairs], dim=1)

    @contextlib.contextmanager
    def _projectors_bypassed(self) -> Iterator[None]:
        def bypass(states: Tensor) -> Tensor:
            """Qwen's projector makes one row of each square of patches."""
            return states.reshape(len(states) // self.tower.spatial_merge_unit, -1) if self.family.has_grid else states

        own = [projector.forward for projector in self.projectors]
        try:
            for projector in self.projectors:
                projector.forward = bypass
            yield
        finally:
            for projector, forward in zip(self.projectors, own, strict=True):
                projector.forward = forward


def _recompute_activations(tower: nn.Module) -> None:
    """A pack's budget counts tokens, and a tower keeps far more for each: SmolVLM's, 0.7 GiB for a tile of 64."""
    lists = (module for module in tower.modules() if isinstance(module, nn.ModuleList))
    for block in next(lists):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
