"""The worker extension for Gemma 3 with images. Each of vLLM's processes imports it before it loads the weights."""

from rollout_workers.compat import accept_flat_siglip_names
from rollout_workers.vllm_receiver import WorkerExtension

__all__ = ["WorkerExtension"]

accept_flat_siglip_names()
