"""The vLLM engine, which runs inside the rollout worker's own process."""

import contextlib
import gc
import math
import multiprocessing.connection
import os
import sysconfig
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rollout_workers import compat
from rollout_workers.buckets import Bucket
from rollout_workers.distinct_prefixes import share_prefixes
from rollout_workers.fingerprints import Changes, Fingerprints
from rollout_workers.gc_pause import gc_paused
from rollout_workers.models import is_multimodal
from rollout_workers.types import MAX_TOP_K, Advanced, EngineSpec, Phase, Request, Sample, Sampling, Trained
from rollout_workers.vision import Processor, is_trained, part_of
from rollout_workers.vllm_images import image_arguments, image_features, prompt_with_images, read_image_files
from rollout_workers.vllm_sampling import TIES, read_group, sampling_parameters

# Only whole blocks are shared between samples, so the CPU's default of 128 never shares a short prompt.
BLOCK_SIZE = 32
GIB = 2**30
ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
SHARED_FILES = ("psm_", "sem.mp-", "vllm_dist_")  # how the names of vLLM's files in /dev/shm begin
BACKENDS = {"object-store": "object-store", "cuda-ipc": "ipc", "nccl": "nccl"}
ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # tensors reach the engine without another copy
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # the learner takes turns on the same cores
    "TRITON_F32_DEFAULT": "ieee",  # or float32 attention on a GPU would really be TF32
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # an engine's processes are all on one machine
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # an actor has threads, which a fork would not survive
}


def engine_path() -> str:
    """vLLM looks for ninja on the PATH. It lies beside Python, in an environment that need not be activated."""
    folders = [sysconfig.get_path("scripts"), *os.get_exec_path()]
    return os.pathsep.join(dict.fromkeys(folders))


def kv_cache_bytes(config: Any, spec: EngineSpec) -> int:
    """On each device: room for `spec.concurrency` sequences of full length, within the limit, but always for one."""
    if spec.kv_cache_gib is not None:
        return int(spec.kv_cache_gib * GIB)
    if not (sequence := sequence_bytes(config, spec)):
        return spec.cache_limit
    spare = 2 * sequence_bytes(config, replace(spec, max_length=1))  # vLLM keeps a block empty. A window straddles one.
    return max(sequence, min(spec.concurrency * sequence, spec.cache_limit)) + spare


def sequence_bytes(config: Any, spec: EngineSpec) -> int:
    """The cache that a sequence of full length takes on each device, or 0 if that is unknown."""
    if set(getattr(config, "layer_types", None) or []) - ATTENTION_LAYERS or hasattr(config, "state_size"):
        return 0  # vLLM enlarges its blocks until a recurrent layer's state fits into one
    heads = math.ceil(
        (getattr(config, "num_key_value_heads", None) or config.num_attention_heads) / spec.tensor_parallel
    )
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    width = 2 * heads * head_size
    if latent := getattr(config, "kv_lora_rank", None):  # some back ends cache the latent vector, and others the heads
        width = max(width, latent + config.qk_rope_head_dim)
    block = config.num_hidden_layers * width * BLOCK_SIZE * getattr(torch, spec.dtype).itemsize
    return math.ceil(spec.max_length / BLOCK_SIZE) * block


def engine_arguments(spec: EngineSpec) -> dict[str, Any]:
    from transformers import AutoConfig

    on_cpu = spec.device == "cpu"
    whole = AutoConfig.from_pretrained(spec.model, trust_remote_code=spec.trust_remote_code)
    config = whole.get_text_config()
    is_text_only = config is whole and not whole.sub_configs and not spec.trust_remote_code
    # float32 and latent attention have back ends of their own.
    has_backend = spec.dtype == "float32" or hasattr(config, "kv_lora_rank") or "attention_config" in spec.arguments
    needs_backend = not (on_cpu or has_backend) and compat.prefers_unusable_attention()
    extension = "vllm_gemma3" if spec.vision and spec.vision.family == "gemma3" else "vllm_receiver"
    return {
        "model": spec.model,
        "trust_remote_code": spec.trust_remote_code,
        "dtype": spec.dtype,
        "max_model_len": spec.max_length,
        "max_num_seqs": spec.concurrency,
        "block_size": BLOCK_SIZE,
        "kv_cache_memory_bytes": kv_cache_bytes(config, spec),
        # With an explicit cache size this only sets how much must be free at start, and the
        # default would refuse a GPU that is shared with the learner.
        "gpu_memory_utilization": 0.05,
        "enable_prefix_caching": True,
        "enforce_eager": on_cpu,  # compiling for a CPU takes minutes
        "logprobs_mode": "processed_logprobs",  # the default ignores the temperature
        "max_logprobs": MAX_TOP_K + TIES,
        "generation_config": "vllm",  # not the checkpoint's sampling defaults
        # Without stop strings it sees only token ids, but a multimodal model insists on a tokenizer.
        "skip_tokenizer_init": is_text_only and not spec.needs_tokenizer,
        "language_model_only": is_multimodal(whole) and not spec.vision,
        "tensor_parallel_size": spec.tensor_parallel,
        "distributed_executor_backend": "mp" if spec.tensor_parallel > 1 else "uni",  # the actor has the GPUs already
        "enable_sleep_mode": bool(spec.turns) and not on_cpu,
        "weight_transfer_config": {"backend": BACKENDS[spec.transport]},
        "worker_extension_cls": f"rollout_workers.{extension}.WorkerExtension",
        **(image_arguments(spec.vision) if spec.vision else {}),
        **({"hf_overrides": {"head_dtype": "float32"}} if spec.float32_head else {}),
        **({"scheduling_policy": "priority"} if spec.in_flight else {}),
        **({"attention_backend": "FLASH_ATTN"} if needs_backend else {}),  # its second choice
        **spec.arguments,
    }


class VllmEngine:
    def __init__(self, spec: EngineSpec) -> None:
        os.environ.update(ENVIRONMENT, PATH=engine_path())
        if spec.chooses_threads:
            os.environ[compat.THREADS_ARE_VLLMS] = "1"
        os.environ.pop("VLLM_CPU_KVCACHE_SPACE", None)  # it would override the size that the config asks for
        with gc_paused():
            from vllm import LLM  # slow, so only a worker imports it

            gc.freeze()  # vLLM does so later anyway. Doing it now saves five full collections.
        if spec.device == "cpu":
            # Even with enforce_eager, vLLM compiles a small function that ranks log-probs. That needs a C++ compiler,
            # and builds 150 MB of headers in the temporary folder at each start.
            torch.compiler.set_stance("force_eager")
        inspecting = compat.inspecting_models_in_process() if spec.device == "cpu" else contextlib.nullcontext()
        with inspecting, gc_paused():
            self.llm = LLM(**engine_arguments(spec))
        for patch in compat.PATCHES + ((*compat.CPU_PATCHES, share_prefixes) if spec.device == "cpu" else ()):
            self.llm.collective_rpc(patch)
        self.processor, self.trained_vision = spec.vision and Processor(spec.vision), spec.trained_vision
        if spec.vision:
            self.llm.collective_rpc(read_image_files, args=(spec.vision,))
        self.tokens_drawn = 0
        self.in_flight = spec.in_flight
        self.advancing: dict[str, tuple[int, Request, Sampling]] = {}  # the unfinished ones of `advance`, by vLLM's id
        self.ended: dict[int, list[Sample]] = {}  # and the groups that it has yet to return
        compat.report_tokens(self.llm, self._count)
        if spec.tensor_parallel > 1:
            _watch_children()
        self.version, self.phase = 0, Phase.SAMPLE
        self.llm.update_weight_version("0")

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        # A cached prompt's last bits differ from a computed one's, and a worker that was replaced has cached nothing.
        self.reset_cache()
        # Not `llm.generate`, which would hold every group's output as Python lists until the last one ends.
        for number, request in enumerate(requests):
            self.llm.llm_engine.add_request(str(number), self._prompt(request), self._parameters(request, sampling))
        groups: dict[int, list[Sample]] = {}
        while len(groups) < len(requests):
            for result in self._step():
                groups[int(result.request_id)] = read_group(result, sampling, self.version)
        return [groups[number] for number in sorted(groups)]

    def advance(
        self, requests: Mapping[int, tuple[Request, Sampling]], seconds: float | None, is_first: bool
    ) -> Advanced:
        if is_first:  # an episode's later turns find their earlier ones in the cache
            self._drop_advancing()
            self.reset_cache()
        for number, (request, sampling) in requests.items():
            name, parameters = f"advance-{number}", self._parameters(request, sampling)
            self.advancing[name] = number, request, sampling
            # The priority of `generate` is 0.
            self.llm.llm_engine.add_request(name, self._prompt(request), parameters, priority=1 + number)
        end, drawn = time.monotonic() + (math.inf if seconds is None else seconds), self.tokens_drawn
        # It never returns without a token, so that an engine which is stuck runs into its deadline.
        while self.advancing and (time.monotonic() < end or self.tokens_drawn == drawn):
            self._step()
        ended, self.ended = self.ended, {}
        return Advanced(ended, self.unfinished())

    def _prompt(self, request: Request) -> dict[str, Any]:
        if self.processor and request.images:
            return prompt_with_images(request, self.processor)
        return {"type": "token", "prompt_token_ids": np.asarray(request.prompt_ids).tolist()}

    def _parameters(self, request: Request, sampling: Sampling) -> Any:
        banned = self.processor.spec.banned if self.processor else ()
        return sampling_parameters(request, sampling, self.llm.model_config.get_vocab_size(), banned)

    def _step(self) -> list[Any]:
        """One pass of the model. Returns the results that end with it, but keeps those that belong to `advance`."""
        others = []
        for result in (result for result in self.llm.llm_engine.step() if result.finished):
            if result.request_id not in self.advancing:
                others.append(result)
                continue
            number, request, sampling = self.advancing.pop(result.request_id)
            group = read_group(result, sampling, self.version)
            if sampling.returns_features and request.images:
                features = self.llm.collective_rpc(image_features, args=(request.images,))[0]
                group = [replace(sample, features=features) for sample in group]
            self.ended[number] = _with_version_spans(group, result) if self.in_flight else group
        return others

    def unfinished(self) -> int:
        return self.llm.llm_engine.get_num_unfinished_requests()

    def _count(self, tokens: int) -> None:
        self.tokens_drawn += tokens

    def connect(self, host: str, port: int, world_size: int, first_rank: int) -> None:
        """Joins an `NcclSender`'s group, and leaves any earlier one."""
        self.llm.shutdown_weight_transfer_engine()
        place = {"master_address": host, "master_port": port, "world_size": world_size, "rank_offset": first_rank}
        self.llm.init_weight_transfer_engine({"init_info": place})

    def begin_weights(self) -> None:
        self.llm.start_weight_update()

    def receive_weights(self, bucket: Bucket) -> None:
        self.llm.update_weights({"update_info": vars(bucket)})

    def finish_weights(self, version: int) -> None:
        self.llm.finish_weight_update(str(version))
        self.reset_cache()
        self.version = version

    def take_fingerprints(self) -> None:
        self.llm.collective_rpc(_take_fingerprints, args=(self.trained_vision,))

    def changes(self) -> Changes:
        return Changes.join(self.llm.collective_rpc(_changes, args=(self.trained_vision,)))

    def set_phase(self, phase: Phase) -> None:
        if phase > self.phase == Phase.SAMPLE:
            self._drop_advancing()
            while compat.has_passes_left(self.llm):  # vLLM refuses to free a cache that one of them may use
                self._step()
            if phase == Phase.SYNC:
                self.llm.sleep(level=0)
                self.llm.release_kv_cache_memory()
        if phase == Phase.LEARN != self.phase:
            # Level 2 would save a copy to main memory, but then every wake-up would need a sync.
            self.llm.sleep(level=1)
        if phase < self.phase == Phase.LEARN:
            self.llm.wake_up(tags=["weights"])
        if phase == Phase.SAMPLE != self.phase and not self.llm.wake_up(tags=["kv_cache"]):
            raise RuntimeError("vLLM did not wake up")
        self.phase = phase

    def _drop_advancing(self) -> None:
        """Requests are left over if the driver has given up their batch."""
        if self.advancing:
            self.llm.llm_engine.abort_request(list(self.advancing))
        self.advancing, self.ended = {}, {}

    def reset_cache(self) -> None:
        """Samples in flight keep their tokens and lose their keys and values, which vLLM computes again.

        vLLM's `pause_generation(mode="keep")` does the same. Here the pause needs no call, as only `_step` draws.
        On a GPU one pass is always under way, from before the sync. vLLM drops its tokens, and draws them again.
        """
        if not self.in_flight:
            self._drop_advancing()
        # A reload keeps the keys and values of cached prompts, and a failed reset only returns False.
        if not self.llm.reset_prefix_cache(reset_running_requests=self.in_flight):
            raise RuntimeError("vLLM could not clear its prefix cache, which holds the old weights' results")
        if self.processor:  # it keeps the features of images too
            self.llm.llm_engine.reset_encoder_cache()


def _with_version_spans(group: list[Sample], result: Any) -> list[Sample]:
    """vLLM labels each token with the version that `finish_weights` last gave it."""
    spans = {
        output.index: tuple((int(span.version), span.end - span.start) for span in output.weight_versions)
        for output in result.outputs
    }
    return [replace(sample, weights_version=spans[i][0][0], version_spans=spans[i]) for i, sample in enumerate(group)]


def _take_fingerprints(worker: Any, vision: Trained) -> None:
    worker.fingerprints = Fingerprints(_synced_weights(worker, vision))


def _changes(worker: Any, vision: Trained) -> Changes:
    return worker.fingerprints.compare(_synced_weights(worker, vision))


def _synced_weights(worker: Any, vision: Trained) -> compat.Named:
    return (each for each in compat.weights_in_use(worker) if not part_of(each[0]) or is_trained(each[0], vision))


def _watch_children() -> None:
    """Ties the processes that vLLM starts for tensor parallelism to this one, so that they all end together."""
    children = multiprocessing.active_children()
    threading.Thread(target=_end_with_any, args=([child.sentinel for child in children],), daemon=True).start()
    # All have opened their files in /dev/shm by now. Unlinking those means that a kill cannot leak them.
    # They are known by inode, as a semaphore's maker maps it under a temporary name.
    maps = (Path(f"/proc/{pid}/maps").read_text() for pid in (os.getpid(), *(child.pid for child in children)))
    inodes = {int(line.split()[4]) for text in maps for line in text.splitlines() if " /dev/shm/" in line}
    for entry in os.scandir("/dev/shm"):
        if entry.name.startswith(SHARED_FILES) and entry.inode() in inodes:
            Path(entry).unlink(missing_ok=True)


def _end_with_any(sentinels: list[int]) -> None:
    """Exits when one of the processes ends, so that the engine is replaced. vLLM would only fail every later call."""
    multiprocessing.connection.wait(sentinels)
    print("One of the engine's processes has ended.", flush=True)
    os._exit(1)
