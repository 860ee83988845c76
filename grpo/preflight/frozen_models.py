"""The files of a run's reference and teacher, checked against the model whose samples they will score."""

from pathlib import Path

from grpo.config.schema import Config
from grpo.errors import InputError, logger
from grpo.preflight.model_files import ModelFiles


def load_reference(config: Config, model: ModelFiles, revision: str | None) -> ModelFiles | None:
    """None where the model is its own reference, or none is needed."""
    if config.model.reference is None or not (config.algorithm.kl.needs_reference or config.eval.drift):
        return None
    reference = ModelFiles(config.model, "reference", revision)
    _check_comparable(reference, model)
    shape = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "tie_word_embeddings")
    same_shape = all(getattr(model.config, key, None) == getattr(reference.config, key, None) for key in shape)
    if config.algorithm.reference.refresh_every and not same_shape:
        raise InputError("algorithm.reference.refresh_every needs a model.reference of the model's shape. Remove one.")
    return reference


def load_teacher(config: Config, model: ModelFiles, revision: str | None) -> ModelFiles | None:
    if not (settings := config.teacher):
        return None
    if settings.revision and Path(settings.name).is_absolute():
        raise InputError(f"teacher.revision is for a hub model, and {settings.name} is a folder. Remove it.")
    teacher = ModelFiles(config.model, "teacher.name", revision or settings.revision, settings.name)
    model.check_trainable(in_vllm=False)  # with a teacher, even `grpo eval` loads it into the learner
    _check_comparable(teacher, model)
    return teacher


def stop_tokens(
    config: Config, model: ModelFiles, reference: ModelFiles | None, teacher: ModelFiles | None
) -> tuple[int, ...]:
    """The policy learns to end its turns as these two do. If their stop tokens ended none, it would never stop."""
    stops = set(model.stop_token_ids(config.rollout.stop_tokens))
    for other in filter(None, [reference, teacher if config.teacher and config.teacher.weight else None]):
        if added := [
            token for token in other.stop_token_ids([]) if token not in stops and token < model.config.vocab_size
        ]:
            names = ", ".join(map(repr, other.tokenizer.convert_ids_to_tokens(added)))
            logger.warning(f"{other.key} ends its turns with {names}, which is added to the run's stop tokens.")
            stops.update(added)
    return tuple(sorted(stops))


def _check_comparable(other: ModelFiles, model: ModelFiles) -> None:
    """Refuses a reference or a teacher that cannot score the model's samples. Their padding may differ."""
    other.check_trainable(in_vllm=False)
    ours, theirs = model.tokenizer.get_vocab(), other.tokenizer.get_vocab()
    if ours != theirs:
        _, token = min((number, token) for token, number in ours.items() ^ theirs.items())
        raise InputError(
            f"{other.key}: {other.name} has another tokenizer than {model.name}, so no KL between them is defined. "
            f"Its vocabulary has {len(theirs):,} tokens against {len(ours):,}, and the first to differ is {token!r}. "
            "Choose a model of the same family."
        )


def check_context(other: ModelFiles, max_length: int) -> None:
    if max_length > (other.context or max_length):
        raise InputError(
            f"{other.key}: its context is {other.context} tokens, and a sample may have {max_length}. "
            "Lower data.max_prompt_tokens or rollout.max_new_tokens."
        )
