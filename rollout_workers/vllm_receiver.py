"""Adds Ray's object store to vLLM's weight transports, so that all three are driven by the same calls."""

from typing import Any

from vllm.distributed.weight_transfer import WeightTransferEngine, WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferInitInfo
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from rollout_workers.buckets import RawBucket


class WorkerExtension:
    """Each of vLLM's worker processes imports this class, and by that registers the transport below."""


class ObjectStoreReceiver(WeightTransferEngine):
    init_info_cls, update_info_cls = WeightTransferInitInfo, RawBucket

    def init_transfer_engine(self, init_info: Any) -> None:
        """There is no connection to make."""

    def start_weight_update(self) -> None:
        # Without this, loading fails on a CPU, where linear weights are repacked.
        initialize_layerwise_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """vLLM's own method ends by waiting for the accelerator, which fails on a CPU. These copies need no wait."""
        self.receive_weights(self.parse_update_info(update_info))

    def receive_weights(self, update_info: RawBucket) -> None:
        self.model.load_weights(update_info.open().items())

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)

    def shutdown(self) -> None:
        """There is no connection to close."""


WeightTransferEngineFactory.register_engine("object-store", ObjectStoreReceiver)
