"""What differs between the families of models that read images, and the one call of their processor."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import PIL.Image

from rollout_workers.image_files import decode, digest_of
from rollout_workers.types import Image, Trained, VisionSpec

if TYPE_CHECKING:  # `grpo score` reads rows without the slow import
    from torch import Tensor


class Family(NamedTuple):
    """transformers and vLLM give the tower and the projector the same names."""

    title: str
    tower: str
    projectors: tuple[str, ...]
    has_grid: bool = False  # an image's tokens have positions on three axes
    sees_ahead: bool = False  # an image's tokens attend to all of that image


FAMILIES = {
    "idefics3": Family("SmolVLM", "vision_model", ("connector",)),
    "qwen2_5_vl": Family("Qwen2.5-VL", "visual", ("merger",), has_grid=True),
    "qwen3_vl": Family("Qwen3-VL", "visual", ("merger", "deepstack_merger_list"), has_grid=True),
    "gemma3": Family("Gemma 3", "vision_tower", ("multi_modal_projector",), sees_ahead=True),
}
FEATURE_CACHE_BYTES = 2**29  # what an engine, and a learner rank, keep of a frozen tower's outputs


def part_of(name: str) -> Literal["tower", "projector"] | None:
    """Where a tensor or a module belongs. Qwen's projector lies within its tower."""
    steps = set(name.split("."))
    if any(steps.intersection(family.projectors) for family in FAMILIES.values()):
        return "projector"
    return "tower" if any(family.tower in steps for family in FAMILIES.values()) else None


def is_trained(name: str, trained: Trained) -> bool:
    """Whether that is a part which reads images, and is among those that are trained."""
    return part_of(name) in {"none": (), "projector": ("projector",), "all": ("projector", "tower")}[trained]


class Processor:
    """The model's processor under the run's settings. It gets one image at a time, so none depends on another."""

    def __init__(self, spec: VisionSpec) -> None:
        self.spec, self.family = spec, FAMILIES[spec.family]
        self.grid = lru_cache(4096)(self._grid)

    @cached_property
    def loaded(self) -> Any:
        from transformers import AutoProcessor

        # Some settings count only here, and others only in a call.
        return AutoProcessor.from_pretrained(self.spec.folder, **copy.deepcopy(self.spec.processor_kwargs))

    def pixels(self, image: Image) -> dict[str, Tensor]:
        """The arguments of the model's `get_image_features`."""
        try:
            picture = decode(image.file)
        except ValueError:
            picture = None
        if picture is None or digest_of(picture) != image.digest:
            raise RuntimeError(f"the image of {image.origin} has changed or gone since the run began. Restore it.")
        return {name: value for name, value in self._call(picture).items() if name.startswith(("pixel_", "image_"))}

    def written(self, size: tuple[int, int]) -> str:
        """What takes the place of the chat template's image token, for an image of that size."""
        found = self._call(PIL.Image.new("RGB", size), return_text_replacement_offsets=True)
        return found["text_replacement_offsets"][0][0]["replacement"]

    def tiling(self, size: tuple[int, int]) -> Hashable:
        """Sizes for which this is equal are `written` alike. It takes no pixels, so it is fast."""
        reader = self.loaded.image_processor
        if not reader.do_resize or getattr(reader, "do_pan_and_scan", False):
            return size
        count = getattr(reader, "get_number_of_image_patches", None)
        return count and count(size[1], size[0], {})

    def _grid(self, size: tuple[int, int]) -> Tensor:
        """[3]: the frames, rows and columns of an image's patches."""
        return self._call(PIL.Image.new("RGB", size))["image_grid_thw"][0]

    def _call(self, picture: PIL.Image.Image, **options: Any) -> Any:
        # Gemma's processor would put its defaults over those that a saved model has for cropping.
        saved = {name: value for name, value in vars(self.loaded.image_processor).items() if "pan_and_scan" in name}
        options |= {name: value for name, value in saved.items() if value} | copy.deepcopy(self.spec.processor_kwargs)
        return self.loaded(text=[self.loaded.image_token], images=[[picture]], return_tensors="pt", **options)
