"""Shows vLLM images, past its own processing.

A request holds the run's token ids and each image's file. The file becomes pixels only when the tower is about to read
it, so a long queue of requests takes little memory, and vLLM cannot resize or tile in another way than the learner.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from rollout_workers.types import Floats, Image, Request, VisionSpec
from rollout_workers.vision import FAMILIES, FEATURE_CACHE_BYTES, Processor


def image_arguments(spec: VisionSpec) -> dict[str, Any]:
    """For `LLM`. It sizes its buffers for the largest image that the processor's settings allow."""
    return {
        "mm_processor_kwargs": spec.processor_kwargs,
        "limit_mm_per_prompt": {"video": 0},
        "mm_processor_cache_gb": 0,
        "mm_device_do_normalize": False,  # the processor has done that
        "skip_mm_profiling": True,
        "disable_chunked_mm_input": FAMILIES[spec.family].sees_ahead,
    }


def prompt_with_images(request: Request, processor: Processor) -> dict[str, Any]:
    """vLLM keys its prefix cache and its cache of features on the hashes."""
    from vllm.inputs.engine import mm_input
    from vllm.multimodal.inputs import (
        MultiModalBatchedField,
        MultiModalFieldElem,
        MultiModalKwargsItem,
        MultiModalKwargsItems,
        PlaceholderRange,
    )

    ids, items, places = np.asarray(request.prompt_ids), [], []
    for image in request.images:
        fields = {"image": torch.frombuffer(bytearray(pickle.dumps(image)), dtype=torch.uint8)}
        fields |= {"image_grid_thw": processor.grid(image.size)} if processor.family.has_grid else {}
        on_cpu = MultiModalBatchedField(keep_on_cpu=True)
        items.append(MultiModalKwargsItem({name: MultiModalFieldElem(data, on_cpu) for name, data in fields.items()}))
        is_placeholder = torch.from_numpy(ids[image.start : image.stop] == processor.spec.placeholder)
        places.append(PlaceholderRange(image.start, len(is_placeholder), is_placeholder))
    hashes = [image.digest for image in request.images]
    return mm_input(ids.tolist(), MultiModalKwargsItems({"image": items}), {"image": hashes}, {"image": places})


class Features:
    """Takes the place of the model's `embed_multimodal`. While nothing of it is trained, its results are kept.

    Each image has a pass of its own. So its last bits do not depend on what is in the cache, and a resume is exact.
    """

    def __init__(self, spec: VisionSpec, embed: Callable[..., Sequence[Tensor]], device: torch.device) -> None:
        self.processor, self.embed, self.device = Processor(spec), embed, device
        self.cache = LRUCache[str, Tensor](FEATURE_CACHE_BYTES * (spec.trained == "none"), lambda rows: rows.nbytes)

    def __call__(self, image: Sequence[Tensor], **_: Any) -> list[Tensor]:
        return [self.of(pickle.loads(each.cpu().numpy().tobytes())) for each in image]

    @torch.inference_mode()
    def of(self, image: Image) -> Tensor:
        if (features := self.cache.get(image.digest)) is None:
            (features,) = self.embed(**self._inputs(image))
            if features.nbytes <= self.cache.maxsize:
                self.cache[image.digest] = features
        return features

    def _inputs(self, image: Image) -> dict[str, Tensor]:
        """vLLM takes a list of tiles with their number, where transformers has a batch of such lists."""
        inputs = self.processor.pixels(image)
        if inputs["pixel_values"].ndim == 5:
            inputs = {name: tensor[0] for name, tensor in inputs.items()}
        inputs = {name: each.to(self.device) if name.startswith("pixel_") else each for name, each in inputs.items()}
        return inputs | {"num_patches": torch.tensor([len(inputs["pixel_values"])])}


# `LLM.collective_rpc` runs these on each of vLLM's workers.


def read_image_files(worker: Any, spec: VisionSpec) -> None:
    model = worker.model_runner.get_model()
    model.embed_multimodal = Features(spec, model.embed_multimodal, worker.device)


def image_features(worker: Any, images: Sequence[Image]) -> tuple[Floats, ...]:
    features = worker.model_runner.get_model().embed_multimodal
    return tuple(features.of(image).float().cpu().numpy() for image in images)
