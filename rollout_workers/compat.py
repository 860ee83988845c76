"""Every use of vLLM's private names, and every patch. tests/rollout_workers/test_compat.py fails when one moves."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def inspecting_models_in_process() -> Iterator[None]:
    """To keep CUDA out of its own process, vLLM inspects a new model in another. On a CPU that only repeats imports."""
    from vllm.model_executor.models import registry

    original, registry._run_in_subprocess = registry._run_in_subprocess, lambda inspect: inspect()
    try:
        yield
    finally:
        registry._run_in_subprocess = original


# `LLM.collective_rpc` runs the next two functions on each of vLLM's workers.


def ignore_absent_head(worker: Any) -> None:
    """A tied head is always sent. Some of vLLM's models, such as Gemma 2, have none and would refuse it."""
    model = worker.model_runner.get_model()
    if not any(name.endswith("lm_head") for name, _ in model.named_modules(remove_duplicate=False)):
        load = model.load_weights
        model.load_weights = lambda weights: load(item for item in weights if item[0] != "lm_head.weight")


def allow_chunked_prefill(worker: Any) -> None:
    """For a CPU. A prompt that does not fit into one step's tokens is read in parts, with a draw after each part.

    vLLM discards those draws and winds the request's generator back, which raises with a CPU's generator.
    So such a request is without its generator for that step, and its samples do not depend on the split.
    """
    runner, sample = worker.model_runner, worker.model_runner.sample_tokens
    if not hasattr(runner, "discard_request_mask"):  # the second model runner has no generators
        return

    def sample_tokens(*arguments: Any) -> Any:
        generators, is_partial = runner.input_batch.generators, runner.discard_request_mask.np
        removed = {row: generators.pop(row) for row in list(generators) if is_partial[row]}
        try:
            return sample(*arguments)
        finally:
            generators.update(removed)

    runner.sample_tokens = sample_tokens
