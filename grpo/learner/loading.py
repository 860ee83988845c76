"""Loading a model a few layers at a time, so that a large one is never in main memory all at once.

`open_model` reads the first layers and leaves the others on the meta device. `place_model` then reads each further
*part* when it is needed, moves its layers to the rank's device and shards them.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, GenerationConfig

from grpo.cluster.host import note_progress
from grpo.learner.compat import allow_compiled_variants, without_device_hooks
from grpo.learner.precision import needs_float32
from grpo.learner.ranks import Ranks
from rollout_workers.models import auto_class, dequantised, synced_tensors, text_part
from rollout_workers.types import Trained
from rollout_workers.vision import part_of

PART_ELEMENTS = 2**29  # 2 GiB in float32
COMPILED_VARIANTS = 64  # Each model, each kind of mask and a pass without a gradient have their own.
Parts = Iterator[dict[str, Tensor]]


class Backbone(nn.Module):
    """A model whose forward pass stops before the head. It is FSDP's root, and so holds the embeddings and the head.

    The root stays gathered after a pass, so a rank can call the head for as many chunks of logits as it needs.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, read_images: Callable[[], dict[str, Any]] = dict, **inputs: Any) -> Tensor:
        """`read_images` gives further inputs. It is called here, where the tower's weights have been gathered."""
        note_progress()
        return self.model.base_model(**inputs | read_images(), use_cache=False)[0]

    def reshard(self) -> None:
        """Does nothing on one rank. `fully_shard` overrides it to free the parameters that the last pass gathered."""


def caps_attention_logits(config: Any) -> bool:
    """Such a model, as Gemma 2 is, needs eager attention. The default one leaves out the cap, which vLLM applies."""
    return bool(getattr(config, "attn_logit_softcapping", None))


def open_model(folder: str, trust_remote_code: bool = False, vision: Trained = "none") -> tuple[Any, Parts]:
    """Returns the model with its first part loaded, and an iterator that reads the other parts."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    options = {"attn_implementation": "eager"} if caps_attention_logits(config) else {}

    def load(**placement: Any) -> Any:
        model, loading_info = auto_class(config).from_pretrained(
            folder,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=trust_remote_code,
            **options,
            **dequantised(config),
            **placement,
        )
        if loading_info["missing_keys"]:  # transformers would fill them with random numbers
            raise ValueError(f"{folder} has no weights for {sorted(loading_info['missing_keys'])[:5]}")
        return model

    parts = read_in_parts(load, meta_model(config, trust_remote_code))
    model = next(parts)
    # Some generation configs load but fail validation on saving, so the driver copies that file instead.
    model.generation_config = GenerationConfig()
    for parameter in set(model.parameters()) - set(synced_tensors(model, vision).values()):
        parameter.requires_grad_(False)
    # It stays in evaluation mode. With dropout, policy, old and reference would differ on equal weights.
    return model.eval(), map(loaded_tensors, parts)


def place_model(model: Any, parts: Parts, ranks: Ranks, dtype: torch.dtype, keep_float32: bool = False) -> Backbone:
    """Loads the remaining parts, and puts each layer on the rank's device, sharded if there are several ranks.

    Trained weights are float32 whatever `dtype` is, as bfloat16 would round a small update away. `keep_float32` keeps
    the frozen weights in float32 too.
    """
    backbone, blocks = Backbone(model), find_blocks(model)[1]
    inside = set(map(id, blocks.parameters()))
    outside = [parameter for parameter in model.parameters() if id(parameter) not in inside]
    # Ranks exchange weights in the arithmetic's dtype, and add up gradients in float32.
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for unit in (*blocks, backbone):
        note_progress()
        while any(parameter.is_meta for parameter in unit.parameters()):
            _add_part(model, next(parts))
        rounded = set() if keep_float32 else frozen_linear_weights(model, unit)
        for parameter in outside if unit is backbone else unit.parameters():
            kept = dtype if parameter in rounded else torch.float32
            parameter.data = parameter.to(ranks.device, kept, copy=not _owns_its_memory(parameter))
        for buffer in unit.buffers():
            buffer.data = buffer.to(ranks.device, copy=True)
        if ranks.mesh:
            fully_shard(unit, mesh=ranks.mesh, mp_policy=precision, reshard_after_forward=unit is not backbone)
            # Otherwise an expert that only some ranks used would have its gradient added to another expert's.
            # So would a tower, on the ranks whose trees have an image. The switch exists from torch 2.13 on.
            may_idle = unit is not backbone or any(p.requires_grad and part_of(n) for n, p in model.named_parameters())
            if may_idle and (include_unused := getattr(unit, "set_reduce_scatter_unused_params", None)):
                include_unused(True)
    return backbone


def _owns_its_memory(tensor: Tensor) -> bool:
    """A tensor that needed no conversion is still a view of the model's file, or of a larger tensor."""
    storage = tensor.untyped_storage()
    return storage.resizable() and storage.nbytes() == tensor.nbytes and tensor.is_contiguous()


@torch.no_grad()
def fit_vocabulary(model: Any, size: int) -> None:
    """Gives a frozen model the policy's number of tokens, where the two only pad one tokenizer differently.

    Padding that the policy lacks is cut off. Padding that only the policy has gets the mean of the other tokens'
    weights. That makes it unlikely but not impossible, so the KL stays finite, and a sample that holds it can be read.
    """
    if (own := len(model.get_output_embeddings().weight)) == size:
        return
    model.resize_token_embeddings(size, mean_resizing=False)  # its own means have noise, which would differ by rank
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        for weights in layer.parameters():
            weights[own:] = weights[:own].mean(0)


def read_in_parts(load: Callable[..., Any], like: Any) -> Iterator[Any]:
    """Yields models from `load`, each with a few layers loaded and the others on the meta device.

    The first has at least the first two layers, and everything outside the layers. The files are read through
    transformers, because it may rename and fuse their tensors.
    """
    name, blocks = find_blocks(like)
    largest = max((sum(p.numel() for p in block.parameters()) for block in blocks), default=1)
    count = max(2, PART_ELEMENTS // largest)
    if len(blocks) <= count:
        yield load()
        return
    for first in range(0, len(blocks), count):
        device_map = {f"{name}.{n}": "cpu" if first <= n < first + count else "meta" for n in range(len(blocks))}
        with without_device_hooks():
            model = load(device_map={"": "meta" if first else "cpu"} | device_map)
        yield model


def loaded_tensors(model: Any) -> dict[str, Tensor]:
    tensors = dict(model.named_buffers(remove_duplicate=False)) | model.state_dict()
    return {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}


def _add_part(model: Any, part: dict[str, Tensor]) -> None:
    for name, tensor in part.items():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        module = getattr(module, "base_layer", module)  # inside an adapter
        if (placeholder := getattr(module, leaf)).is_meta:
            is_parameter = isinstance(placeholder, nn.Parameter)
            setattr(module, leaf, nn.Parameter(tensor, placeholder.requires_grad) if is_parameter else tensor)


def meta_model(config: Any, trust_remote_code: bool = False) -> Any:
    """Returns a model on the meta device, whose tensors have shapes and take no memory."""
    with torch.device("meta"):
        return auto_class(config).from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


@torch.no_grad()
def two_layer_copy(model: Any, device: str) -> Any:
    """Returns a copy with the first two layers only, so that a model of any size can be tested on one device."""
    _, blocks = find_blocks(model)
    memo: dict[int, Any] = {}  # shared by both copies, so that the layers and the rest still have one config
    memo[id(blocks)] = first_two = copy.deepcopy(blocks[:2], memo)
    trial = copy.deepcopy(model, memo).to(device)
    try:
        trial.base_model(torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False)
    except IndexError:  # the model's code takes the number of layers from its config, so the two are repeated
        first_two.extend(first_two[number % 2] for number in range(2, len(blocks)))
    return trial


def find_blocks(model: Any) -> tuple[str, nn.ModuleList]:
    """Returns the name and the list of the transformer's layers: the text part's list with the most parameters."""
    text = set(text_part(model).modules())
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    lists = [(name, module) for name, module in lists if module in text]
    return max(lists, key=lambda found: sum(p.numel() for p in found[1].parameters()), default=("", nn.ModuleList()))


def frozen_linear_weights(model: Any, within: nn.Module) -> set[Tensor]:
    """These may be stored in bfloat16, as bfloat16 arithmetic would round them before each use anyway."""
    text = {*text_part(model).parameters(), model.get_output_embeddings().weight}  # the rest is saved as it came
    layers = [(f".{name.removesuffix('.base_layer')}.weight", module) for name, module in within.named_modules()]
    linear = {module.weight for name, module in layers if type(module) is nn.Linear and not needs_float32(name)} & text
    return {weight for weight in linear - {model.get_input_embeddings().weight} if not weight.requires_grad}


def compile_layers(model: Any) -> None:
    """The layers share their compiled code, which serves for any number of tokens."""
    allow_compiled_variants(COMPILED_VARIANTS)
    for block in find_blocks(model)[1]:
        block.forward = torch.compile(block.forward, dynamic=True)


def recompute_activations(model: Any) -> None:
    """Turns on activation checkpointing. transformers' own switch needs training mode, which brings dropout back."""
    for block in find_blocks(model)[1]:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
