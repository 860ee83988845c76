"""A config's prompts, for its model's tokenizer and context."""

from collections.abc import Callable
from pathlib import Path

from grpo.config.schema import Config
from grpo.data.loading import Share, keep_first, prepare, read_shares
from grpo.data.prompts import PromptEncoder
from grpo.errors import InputError
from grpo.model_files import ModelFiles
from rewards.scorer import Scorer


def load_inputs(
    config: Config, scorer: Scorer, notify: Callable[[str], None], training: bool, revision: str | None
) -> tuple[ModelFiles, list[Share], list[Share]]:
    """The model without its weights, and each source's prompts for training and for evaluation."""
    train, held_out = read_shares(config.data, scorer, notify, training)
    held_out = keep_first(held_out, config.eval.max_prompts)
    model = ModelFiles(config.model, "name", revision)
    if config.model.revision and Path(config.model.name).is_absolute():
        raise InputError(f"model.revision is for a hub model, and {config.model.name} is a folder. Remove it.")
    encoder = PromptEncoder(config.data, model.tokenizer)
    if config.model.adapter and model.name != config.model.name:
        notify("model.name is an adapter too. Only its base is used, with model.adapter on it.")
    for share in train:
        prepare(share, encoder, scorer, _prompt_limit(config, model, "rollout"), notify)
    for share in held_out:
        prepare(share, encoder, scorer, _prompt_limit(config, model, "eval"), notify)
    return model, train, held_out


def load_reference(config: Config, model: ModelFiles, max_length: int, revision: str | None) -> ModelFiles | None:
    """None where the model is its own reference, or none is needed."""
    if config.model.reference is None or not (config.algorithm.kl.needs_reference or config.eval.drift):
        return None
    reference = ModelFiles(config.model, "reference", revision)
    ours, theirs = model.config.vocab_size, reference.config.vocab_size
    if ours != theirs or model.tokenizer.get_vocab() != reference.tokenizer.get_vocab():
        how = (
            f"{theirs:,} tokens against {ours:,}" if ours != theirs else "its tokenizer numbers the tokens differently"
        )
        raise InputError(
            f"model.reference: {reference.name} has another vocabulary than {model.name} ({how}), so no KL between "
            "them is defined. Choose a model of the same family."
        )
    if max_length > (reference.context or max_length):
        raise InputError(
            f"model.reference: its context is {reference.context} tokens, and a sample may have {max_length}. "
            "Lower data.max_prompt_tokens or rollout.max_new_tokens."
        )
    shape = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "tie_word_embeddings")
    same_shape = all(getattr(model.config, key, None) == getattr(reference.config, key, None) for key in shape)
    if config.algorithm.reference.refresh_every and not same_shape:
        raise InputError("algorithm.reference.refresh_every needs a model.reference of the model's shape. Remove one.")
    return reference


def _prompt_limit(config: Config, model: ModelFiles, section: str) -> int | None:
    if model.context is None:
        return config.data.max_prompt_tokens
    new_tokens = getattr(config, section).max_new_tokens or config.rollout.max_new_tokens
    room = model.context - new_tokens
    if room < 1:
        raise InputError(
            f"{section}.max_new_tokens is {new_tokens}, which leaves no room for a prompt in "
            f"the model's context of {model.context} tokens. Lower it."
        )
    return min(room, config.data.max_prompt_tokens or room)
