"""A config's prompts, for its model's tokenizer and context."""

from collections.abc import Callable

from grpo.config.schema import Config
from grpo.data.loading import Share, keep_first, prepare, read_shares
from grpo.data.prompts import PromptEncoder
from grpo.errors import InputError
from grpo.model_files import ModelFiles
from rewards.scorer import Scorer


def load_inputs(
    config: Config, scorer: Scorer, notify: Callable[[str], None], training: bool
) -> tuple[ModelFiles, list[Share], list[Share]]:
    """The model without its weights, and each source's prompts for training and for evaluation."""
    train, held_out = read_shares(config.data, scorer, notify, training)
    held_out = keep_first(held_out, config.eval.max_prompts)
    model = ModelFiles(config.model.name)
    encoder = PromptEncoder(config.data, model.tokenizer)
    for share in train:
        prepare(share, encoder, scorer, _prompt_limit(config, model, "rollout"), notify)
    for share in held_out:
        prepare(share, encoder, scorer, _prompt_limit(config, model, "eval"), notify)
    return model, train, held_out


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
