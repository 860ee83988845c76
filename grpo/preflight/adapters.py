"""Checks that the learner can go on training a saved PEFT adapter, and merges an adapter into its base."""

import warnings
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from transformers import GenerationConfig

from grpo.config.training import LoraSettings
from grpo.errors import InputError
from grpo.learner.loading import meta_model
from grpo.learner.lora import (
    ADAPTER_NAME,
    SAVED_PREFIX,
    adapted_layers,
    adapter_weights,
    add_adapter,
    is_named,
    layers_to_adapt,
    target_layers,
)
from grpo.learner.precision import for_export
from grpo.preflight.model_files import ADAPTER_WEIGHTS, ModelFiles
from rollout_workers.models import auto_class

# With one of these, a layer is no longer its weight plus the product of two matrices, which is what a sync sends.
VARIANTS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "target_parameters", "trainable_token_indices"),
    *("layer_replication", "alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config"),
)
PLAIN_INITIALISATIONS = (True, False, "gaussian", "orthogonal", "eva")  # others, such as PiSSA, change the base too


def settings_of(files: ModelFiles, given: LoraSettings) -> LoraSettings:
    """The `lora` section that stands for the model's adapter. What the config says of it must agree."""
    assert files.adapter
    saved = files.adapter_config
    model = meta_model(files.whole_config, files.trusted)
    try:
        wanted = set(layers_to_adapt(model, given))
    except ValueError as error:
        raise InputError(f"lora: {error}.") from error
    try:
        _check_trainable(model, saved, files.adapter)
    except ValueError as error:
        raise InputError(
            f"{files.adapter_key}: the adapter cannot be trained further on {files.name}: {error}. If that is its "
            "base, merge the two with `grpo export ADAPTER FOLDER`, and train from that folder."
        ) from error
    found = {"rank": saved["r"], "alpha": saved["lora_alpha"], "modules_to_save": saved.get("modules_to_save") or None}
    whole = model.peft_config[ADAPTER_NAME].modules_to_save or []
    differs = {
        "rank": given.rank not in (None, found["rank"]),
        "alpha": given.alpha not in (LoraSettings().alpha, found["alpha"]),
        "targets": given.targets and wanted != set(adapted_layers(model)),
        "modules_to_save": any(not any(is_named(name, [end]) for name in whole) for end in given.modules_to_save or []),
    }
    if keys := [key for key, value in differs.items() if value]:
        raise InputError(
            f"lora.{keys[0]} is not that of the adapter in {files.adapter}, which keeps its own. Remove it."
        )
    return given.model_copy(update=found)


def _check_trainable(model: Any, saved: dict[str, Any], folder: Path) -> None:
    """Puts the adapter on `model`, which has no weights. Raises ValueError."""
    unsupported = {"peft_type": saved.get("peft_type") != "LORA", "bias": saved.get("bias", "none") != "none"}
    unsupported["init_lora_weights"] = saved.get("init_lora_weights", True) not in PLAIN_INITIALISATIONS
    if keys := [key for key, found in unsupported.items() if found] + [key for key in VARIANTS if saved.get(key)]:
        raise ValueError(f"it has {keys[0]}={saved.get(keys[0])}, and the learner trains plain LoRA only")
    tensors, possible = load_file(folder / ADAPTER_WEIGHTS), target_layers(model, None)
    layers = {name.removeprefix(SAVED_PREFIX).partition(".lora_")[0] for name in tensors if ".lora_" in name}
    if outside := layers - possible.keys():
        raise ValueError(f"it adapts {min(outside)}, which is none of the linear layers in the model's blocks")
    add_adapter(model, LoraSettings(), 0, str(folder))
    expected, first_of = adapter_weights(model), dict[torch.Tensor, str]()
    for name, tensor in tensors.items():
        if name not in expected or expected[name].shape != tensor.shape:
            raise ValueError(f"its tensor {name} of shape {tuple(tensor.shape)} has no place in the model")
        if not torch.equal(tensors[first_of.setdefault(expected[name], name)], tensor):
            raise ValueError(f"its {name} has been trained apart from the tensor that the model ties it to")
    for name, parameter in expected.items():
        if parameter not in first_of:
            raise ValueError(f"it lacks {name}")
        if name not in tensors and not saved.get("ensure_weight_tying"):
            raise ValueError(
                f"its {first_of[parameter]} has been trained apart from {name}, which the model ties it to"
            )


def _embedding_rows(model: Any, files: ModelFiles) -> int | None:
    """How many the adapter's own embeddings have, as tokens may have been added for it."""
    assert files.adapter
    own = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    with safe_open(files.adapter / ADAPTER_WEIGHTS, "pt") as saved:
        whole = (name for name in saved.keys() if f"{own}." in name and name.endswith(".weight"))  # noqa: SIM118
        return next((saved.get_slice(name).get_shape()[0] for name in whole), None)


def merge_adapter(files: ModelFiles, target: Path, dtype: str) -> None:
    """Saves the model with its adapter as one. The sum is made in float32, and then rounded without bias."""
    from peft import PeftModel

    options = {"dtype": torch.float32, "trust_remote_code": files.trusted}
    model = auto_class(files.whole_config).from_pretrained(files.folder, **options)
    if rows := _embedding_rows(model, files):
        model.resize_token_embeddings(rows, mean_resizing=False)
    # A tied head is set apart meanwhile, or what is added to it would be added to the embeddings too.
    head = model.get_output_embeddings()
    is_tied = head.weight is model.get_input_embeddings().weight
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Input and output embeddings are no longer tied")
            model = PeftModel.from_pretrained(model, files.adapter, torch_device="cpu").merge_and_unload()
    except (ValueError, RuntimeError, KeyError, AttributeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(f"The adapter {files.adapter} cannot be merged into {files.name}: {cause}") from error
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    if is_tied:
        model.config.tie_word_embeddings = torch.equal(head.weight, embeddings.weight)
        head.weight = embeddings.weight if model.config.tie_word_embeddings else head.weight
    model.generation_config = GenerationConfig()  # transformers refuses to save some that it loads
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = for_export(tensor.data, getattr(torch, dtype), name)
    model.save_pretrained(target)
    files.save_beside_weights(target)
