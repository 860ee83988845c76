"""Decides whether a run shows images, and refuses models that cannot read those that it has."""

from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from typing import Any

from safetensors import safe_open

from grpo.config.schema import Config
from grpo.data.image_tokens import ImageTokens
from grpo.data.loading import PromptSet
from grpo.data.problems import Problem
from grpo.data.prompts import PromptEncoder
from grpo.data.shuffled_images import with_other_images
from grpo.errors import InputError, logger
from grpo.learner.lora import is_named
from grpo.preflight.model_files import ADAPTER_WEIGHTS, ModelFiles
from grpo.preflight.shape import meta_model_of
from rollout_workers.types import Trained, VisionSpec
from rollout_workers.vision import FAMILIES, Processor, is_trained, part_of

PROCESSOR_FILE = "*processor_config.json"
TITLES = ", ".join(family.title for family in FAMILIES.values())


def find_image_tokens(config: Config, model: ModelFiles, problems: Iterable[Problem]) -> ImageTokens | None:
    """None in a run without images. A tool may return one at any time, so a model that can see is then ready to."""
    first = next((problem for problem in problems if problem.pictures), None)
    may_get_some = any(not each.is_agent for each in config.environments.values()) and find_spec("torchvision")
    if not (first or (may_get_some and not _why_blind(model) and config.data.image_field is not False)):
        if config.model.train_vision != "none" or config.model.processor_kwargs:
            logger.warning("model.train_vision and model.processor_kwargs have no effect, as the run has no images.")
        return None
    if first and (cause := _why_blind(model)):
        raise InputError(
            f"{first.origin} has an image that {model.name} would never see, as {cause}. Choose a model that reads "
            f"images ({TITLES}). If the task needs none, set data.image_field to false. To train on the rows that "
            "have none, set data.keep."
        )
    whole, vocabulary = model.whole_config, model.config.vocab_size
    kinds = (getattr(whole, name, None) for name in ("image_token_id", "video_token_id"))
    banned = tuple(token for token in kinds if token is not None and token < vocabulary)
    settings, trained = config.model.processor_kwargs, _trained(config, model)
    processor = Processor(
        VisionSpec(str(model.processor_folder), whole.model_type, settings, banned[0], banned, trained)
    )
    _check_settings(processor, model)
    model.processor = processor.loaded
    needs_template = first or "image" not in str(model.tokenizer.chat_template)  # the tokenizer's may know only text
    if needs_template and processor.loaded.chat_template and not config.data.chat_template:
        model.tokenizer.chat_template = processor.loaded.chat_template
    return ImageTokens(processor)


def refuse_agents(problems: Iterable[Problem]) -> None:
    for problem in problems:
        if problem.pictures and problem.layout.environment and problem.layout.environment.settings.is_agent:
            raise InputError(
                f"{problem.origin} has an image, and an agent's calls can hold only text. Use tools or an environment "
                "in its place or, if the model need not see the image, set data.image_field to false."
            )


def _why_blind(model: ModelFiles) -> str | None:
    if (kind := model.whole_config.model_type) not in FAMILIES:
        has_tower = hasattr(model.whole_config, "vision_config")
        return f"images are not supported for {kind} models" if has_tower else "it reads only text"
    return None if any(model.processor_folder.glob(PROCESSOR_FILE)) else "it has no preprocessor_config.json"


def _check_settings(processor: Processor, model: ModelFiles) -> None:
    """transformers passes over a setting that it does not know."""
    try:
        known = processor.loaded.image_processor.valid_kwargs.__annotations__.keys() - {"return_tensors", "device"}
    except (OSError, ValueError, TypeError, ImportError) as error:
        fix = "Check model.processor_kwargs, and that torchvision is installed, as docs/install.md shows."
        raise InputError(f"{model.key}: cannot load the processor of {model.name}: {error}\n{fix}") from error
    if unknown := processor.spec.processor_kwargs.keys() - known:
        raise InputError(
            f"model.processor_kwargs: this model's processor has no setting {min(unknown)}. It has: "
            f"{', '.join(sorted(known))}."
        )


def _trained(config: Config, model: ModelFiles) -> Trained:
    """An adapter may train more than the setting says. What is trained must be synced, and never be cached."""
    if not (config.lora.rank or model.adapter):
        return config.model.train_vision
    names = [
        name for name, _ in meta_model_of(model).named_modules() if is_named(name, config.lora.modules_to_save or [])
    ]
    if model.adapter:
        with safe_open(model.adapter / ADAPTER_WEIGHTS, "pt") as file:
            names += file.keys()
    parts = set(map(part_of, names))
    held: Trained = "all" if "tower" in parts else "projector" if "projector" in parts else "none"
    wanted = max(held, config.model.train_vision, key=["none", "projector", "all"].index)
    if model.adapter and wanted != held:
        raise InputError(f"model.train_vision: the adapter in {model.adapter} does not train that much. Remove it.")
    return wanted


def with_vision_in_adapter(config: Config, model: ModelFiles, spec: VisionSpec | None) -> Config:
    """Beside a new adapter, the parts that read images are trained in full, and saved with it."""
    if not (spec and config.lora.rank) or model.adapter:
        return config
    ends = (FAMILIES[spec.family].tower, *FAMILIES[spec.family].projectors)
    modules = (name for name, _ in meta_model_of(model).named_modules() if name.rpartition(".")[2] in ends)
    trained = [name for name in modules if is_trained(name, config.model.train_vision)]
    leaves = (f"{name}.{n}" for name in trained for n in _list_items(meta_model_of(model).get_submodule(name)))
    whole = list(dict.fromkeys([*(config.lora.modules_to_save or []), *(name.rstrip(".") for name in leaves)]))
    return config.model_copy(update={"lora": config.lora.model_copy(update={"modules_to_save": whole or None})})


def _list_items(module: Any) -> list[str]:
    """peft cannot save a list of modules as one."""
    return list(map(str, range(len(module)))) if hasattr(module, "__len__") else [""]


def check_sees_alike(other: ModelFiles, model: ModelFiles, spec: VisionSpec) -> None:
    """A reference or a teacher has a tower of its own, and is given the policy's pixels and tokens."""
    sizes = ("image_size", "patch_size", "spatial_merge_size", "scale_factor", "mm_tokens_per_image")

    def geometry(files: ModelFiles) -> list[Any]:
        configs = files.whole_config, getattr(files.whole_config, "vision_config", None)
        return [files.whole_config.model_type, *(getattr(each, name, None) for each in configs for name in sizes)]

    if geometry(other) != geometry(model):
        raise InputError(
            f"{other.key}: {other.name} cannot read this run's images as {model.name} does. Choose a "
            f"{FAMILIES[spec.family].title} model with the same sizes of image and patch. If the run has no "
            "images, set data.image_field to false."
        )


def shuffle_images(train: Sequence[PromptSet], encoder: PromptEncoder, seed: int, limit: int | None) -> None:
    """For the control. `limit` is the room for a prompt in the model's context."""
    if train and not any(prompt.images for one in train for prompt in one.prompts):
        raise InputError("The control shuffled-images needs images, and no row of data.train has one. Remove it.")
    for one in train:
        one.shuffled = list(encoder.encode(with_other_images([prompt.problem for prompt in one.prompts], seed)))
        if long := next((prompt for prompt in one.shuffled if limit and len(prompt.token_ids) > limit), None):
            raise InputError(
                f"{long.problem.origin} does not fit the model's context with another row's image. Make images "
                "smaller with model.processor_kwargs."
            )
