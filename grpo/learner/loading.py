"""MERGED: Putting a model on its device and sharding it, one layer at a time.

Reading a model's weights in float32, some layers at a time, so that a large one is never in memory whole.
"""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from grpo.learner.ranks import Ranks

PART_ELEMENTS = 2**29
Parts = Iterator[dict[str, Tensor]]


def meta_model(config: Any, trust_remote_code: bool = False) -> Any:
    """A model whose tensors have a shape and no memory."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(copy.deepcopy(config), trust_remote_code=trust_remote_code)


def find_blocks(model: Any) -> tuple[str, nn.ModuleList]:
    """The transformer's layers, and their name: the list of modules that holds the most parameters."""
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda found: sum(p.numel() for p in found[1].parameters()), default=("", nn.ModuleList()))


def read_in_parts(load: Callable[..., Any], like: Any) -> Iterator[Any]:
    """Models from `load`, in each of which some layers are real. The first has the first two, and all outside them.

    It goes through transformers, which may rename and fuse the files' tensors.
    """
    name, blocks = find_blocks(like)
    largest = max((sum(p.numel() for p in block.parameters()) for block in blocks), default=1)
    count = max(2, PART_ELEMENTS // largest)
    if len(blocks) <= count:
        yield load()
        return
    for first in range(0, len(blocks), count):
        places = {f"{name}.{n}": "cpu" if first <= n < first + count else "meta" for n in range(len(blocks))}
        with mock.patch("transformers.modeling_utils.accelerate_dispatch"):  # which would prepare it to run like that
            model = load(device_map={"": "meta" if first else "cpu"} | places)
        yield model


def loaded_tensors(model: Any) -> dict[str, Tensor]:
    tensors = dict(model.named_buffers(remove_duplicate=False)) | model.state_dict()
    return {name: tensor for name, tensor in tensors.items() if not tensor.is_meta}


def open_model(folder: str, trust_remote_code: bool = False) -> tuple[Any, Parts]:
    """The model with its first part, and the parts that it still lacks."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    # The default attention leaves out Gemma 2's cap on attention logits, which vLLM applies.
    options = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}

    def load(**placing: Any) -> Any:
        model, report = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            output_loading_info=True,
            trust_remote_code=trust_remote_code,
            **options,
            **placing,
        )
        if report["missing_keys"]:  # transformers would fill them with random numbers
            raise ValueError(f"{folder} has no weights for {sorted(report['missing_keys'])[:5]}")
        return model

    parts = read_in_parts(load, meta_model(config, trust_remote_code))
    model = next(parts)
    # transformers loads generation defaults that it then refuses to save. The driver copies the file instead.
    model.generation_config = GenerationConfig()
    # It stays in evaluation mode. With dropout, policy, old and reference would differ on equal weights.
    return model.eval(), map(loaded_tensors, parts)


def add_part(model: Any, part: dict[str, Tensor]) -> None:
    for name, tensor in part.items():
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        module = getattr(module, "base_layer", module)  # inside an adapter
        if (empty := getattr(module, leaf)).is_meta:
            setattr(
                module, leaf, nn.Parameter(tensor, empty.requires_grad) if isinstance(empty, nn.Parameter) else tensor
            )


class Backbone(nn.Module):
    """A model's body as a forward pass. For FSDP it is the root, which also holds the embeddings and the head.

    The root stays gathered after a pass, so the head can be called for each chunk of logits, as often as a rank needs.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Any) -> Tensor:
        return self.model.base_model(**inputs, use_cache=False)[0]

    def release(self) -> None:
        """Until this is called, the root's parameters are the gathered copies of the last pass."""
        if isinstance(self, FSDPModule):
            self.reshard()


@torch.no_grad()
def two_layer_copy(model: Any, device: str) -> Any:
    """A copy with the first two layers only, on which a model of any size can be tried."""
    _, blocks = find_blocks(model)
    copies: dict[int, Any] = {}  # shared, so that the layers and the rest still have one config
    copies[id(blocks)] = two = copy.deepcopy(blocks[:2], copies)
    trial = copy.deepcopy(model, copies).to(device)
    try:
        trial.base_model(torch.zeros(1, 2, dtype=torch.long, device=device), use_cache=False)
    except IndexError:  # its code counts the layers by its config, so the two stand for all
        two.extend(two[number % 2] for number in range(2, len(blocks)))
    return trial


def frozen_linear_weights(model: Any, within: nn.Module) -> set[Tensor]:
    """The frozen matrices that bfloat16 arithmetic would round before each use anyway."""
    linear = {module.weight for module in within.modules() if type(module) is nn.Linear}
    return {weight for weight in linear - {model.get_input_embeddings().weight} if not weight.requires_grad}


def place_model(model: Any, parts: Parts, ranks: Ranks, dtype: torch.dtype, keep_exact: bool = False) -> Backbone:
    """Weights are float32 whatever the arithmetic, as bfloat16 ones would swallow a small update."""
    backbone, blocks = Backbone(model), find_blocks(model)[1]
    inside = set(map(id, blocks.parameters()))
    outside = [parameter for parameter in model.parameters() if id(parameter) not in inside]
    # Ranks exchange weights in the arithmetic's dtype, and add up gradients in float32.
    precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
    for unit in (*blocks, backbone):
        while any(parameter.is_meta for parameter in unit.parameters()):
            add_part(model, next(parts))
        narrow = set() if keep_exact else frozen_linear_weights(model, unit)
        for parameter in outside if unit is backbone else unit.parameters():
            parameter.data = parameter.to(ranks.device, dtype if parameter in narrow else torch.float32, copy=True)
        for buffer in unit.buffers():
            buffer.data = buffer.to(ranks.device, copy=True)
        if ranks.mesh:
            fully_shard(unit, mesh=ranks.mesh, mp_policy=precision, reshard_after_forward=unit is not backbone)
            # Or an expert that only some ranks used would have its gradient added to another's. From torch 2.13.
            if unit is not backbone and (include_unused := getattr(unit, "set_reduce_scatter_unused_params", None)):
                include_unused(True)
    return backbone


def recompute_activations(model: Any) -> None:
    """transformers' own switch works only in training mode, which would bring dropout back."""
    for block in find_blocks(model)[1]:
        block.forward = partial(checkpoint, block.forward, use_reentrant=False, preserve_rng_state=False)
