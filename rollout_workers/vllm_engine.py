"""vLLM, running inside the worker's own process."""

import math
import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rollout_workers.records import EngineSpec, Request, Sample, Sampling

# Only whole blocks are shared between samples, so the CPU's default of 128 never shares a short prompt.
BLOCK_SIZE = 32
GIB = 2**30
CPU_CACHE_LIMIT = 4 * GIB
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # tensors reach the engine without another copy
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # the learner takes turns on the same cores
    "TRITON_F32_DEFAULT": "ieee",  # or float32 attention on a GPU would really be TF32
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def kv_cache_bytes(config: Any, spec: EngineSpec, limit: int) -> int:
    """Room for `spec.concurrency` sequences of full length, within `limit`, but always for one."""
    if spec.kv_cache_gib is not None:
        return int(spec.kv_cache_gib * GIB)
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    block = 2 * config.num_hidden_layers * heads * head_size * BLOCK_SIZE * getattr(torch, spec.dtype).itemsize
    # The spare blocks: vLLM keeps one empty, and a sliding window can straddle one more.
    sequence, spare = math.ceil(spec.max_length / BLOCK_SIZE) * block, 2 * block
    return max(sequence, min(spec.concurrency * sequence, limit)) + spare


def engine_arguments(spec: EngineSpec) -> dict[str, Any]:
    from transformers import AutoConfig

    on_cpu = spec.device == "cpu"
    limit = CPU_CACHE_LIMIT if on_cpu else torch.cuda.mem_get_info()[0] // 2
    config = AutoConfig.from_pretrained(spec.model, trust_remote_code=spec.trust_remote_code).get_text_config()
    return {
        "model": spec.model,
        "trust_remote_code": spec.trust_remote_code,
        "dtype": spec.dtype,
        "max_model_len": spec.max_length,
        "max_num_seqs": spec.concurrency,
        "block_size": BLOCK_SIZE,
        "kv_cache_memory_bytes": kv_cache_bytes(config, spec, limit),
        # With an explicit cache size this only sets how much must be free at start, and the
        # default would refuse a GPU that is shared with the learner.
        "gpu_memory_utilization": 0.05,
        "enable_prefix_caching": True,
        "enforce_eager": on_cpu,  # compiling for a CPU takes minutes
        "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
        "generation_config": "vllm",  # not the checkpoint's sampling defaults
    }


class VllmEngine:
    def __init__(self, spec: EngineSpec) -> None:
        os.environ.update(ENVIRONMENT)
        os.environ.pop("VLLM_CPU_KVCACHE_SPACE", None)  # it would override the size that the config asks for
        from vllm import LLM  # slow, so only a worker imports it

        if spec.device == "cpu":
            # Even with enforce_eager, vLLM compiles a small function that ranks log-probs. That needs a C++ compiler,
            # and builds 150 MB of headers in the temporary folder at each start.
            torch.compiler.set_stance("force_eager")
        self.llm = LLM(**engine_arguments(spec))
        self.version = 0

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        from vllm import SamplingParams

        # A cached prompt's last bits differ from a computed one's, and a worker that was replaced has cached nothing.
        self.reset_cache()
        parameters = [
            SamplingParams(
                n=sampling.samples,
                seed=request.seed,
                max_tokens=sampling.max_new_tokens,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                top_k=sampling.top_k,
                ignore_eos=True,  # only the listed tokens stop a sample, as in every engine
                stop_token_ids=list(sampling.stop_token_ids),
                logprobs=0,
                detokenize=False,
            )
            for request in requests
        ]
        prompts = [{"prompt_token_ids": list(request.prompt_ids)} for request in requests]
        results = self.llm.generate(prompts, parameters, use_tqdm=False)
        return [
            [self._sample(output) for output in sorted(result.outputs, key=lambda output: output.index)]
            for result in results
        ]

    def _sample(self, output: Any) -> Sample:
        if output.finish_reason not in ("stop", "length"):
            raise RuntimeError(f"vLLM gave up on a sample, with the reason {output.finish_reason!r}")
        steps = zip(output.token_ids, output.logprobs, strict=True)
        logprobs = tuple(entries[token].logprob for token, entries in steps)
        return Sample(tuple(output.token_ids), logprobs, output.finish_reason, self.version)

    def load_weights(self, weights: dict[str, Tensor], version: int) -> None:
        # A bare `model.load_weights` fails on a CPU, where linear weights are repacked after loading.
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights.items())})
        self.reset_cache()
        self.version = version

    def reset_cache(self) -> None:
        # A reload keeps the keys and values of cached prompts, and a failed reset only returns False.
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM could not clear its prefix cache, which holds the old weights' results")
