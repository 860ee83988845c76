"""The object store as one more of vLLM's weight transports, so that all three are driven by the same calls.

Each of vLLM's worker processes imports this module, as it holds their `worker_extension_cls`.
"""

from typing import Any

from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferInitInfo
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from rollout_workers.transport import RawBucket


class Extension:
    """vLLM mixes it into its worker."""

    def ignore_absent_head(self: Any) -> None:
        """A tied head is always sent. Some of vLLM's models, such as Gemma 2, have none and would refuse it."""
        model = self.model_runner.get_model()
        if not any(name.endswith("lm_head") for name, _ in model.named_modules(remove_duplicate=False)):
            load = model.load_weights
            model.load_weights = lambda weights: load(item for item in weights if item[0] != "lm_head.weight")

    def allow_chunked_prefill(self: Any) -> None:
        """On a CPU. A prompt that does not fit into one step's tokens is read in parts, with a draw after each part.

        vLLM discards those draws and winds the request's generator back, which raises with a CPU's generator.
        So such a request is without its generator for that step, and its samples do not depend on the split.
        """
        runner, sample = self.model_runner, self.model_runner.sample_tokens
        if not hasattr(runner, "discard_request_mask"):  # the second model runner has no generators
            return

        def sample_tokens(*arguments: Any) -> Any:
            generators, is_partial = runner.input_batch.generators, runner.discard_request_mask.np
            resting = {row: generators.pop(row) for row in list(generators) if is_partial[row]}
            try:
                return sample(*arguments)
            finally:
                generators.update(resting)

        runner.sample_tokens = sample_tokens


class ObjectStoreReceiver(WeightTransferEngine):
    init_info_cls, update_info_cls = WeightTransferInitInfo, RawBucket

    def init_transfer_engine(self, init_info: Any) -> None:
        """There is no connection to make."""

    def start_weight_update(self) -> None:
        # Without this, loading fails on a CPU, where linear weights are repacked.
        initialize_layerwise_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """vLLM's own then waits for the accelerator, which fails where there is none. These copies block."""
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: RawBucket) -> None:
        self.model.load_weights(update_info.open().items())

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self) -> None:
        """Nor one to close."""


WeightTransferEngineFactory.register_engine("object-store", ObjectStoreReceiver)
