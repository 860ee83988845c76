"""Every use of vLLM's private names, and every patch. tests/rollout_workers/test_compat.py fails when one moves."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

Named = Iterable[tuple[str, Tensor]]
# On a GPU, vLLM samples with one thread, as idle ones would spin. It leaves OMP_NUM_THREADS alone unless this is set,
# and Ray always sets that.
THREADS_ARE_VLLMS = "VLLM_OMP_NUM_THREADS_SET_BY_VLLM"
PROBE_ROWS = 16
GPT_OSS_EXPERTS = {
    "gate_up_proj": "w13_weight",
    "gate_up_proj_bias": "w13_bias",
    "down_proj": "w2_weight",
    "down_proj_bias": "w2_bias",
}


@contextlib.contextmanager
def inspecting_models_in_process() -> Iterator[None]:
    """To keep CUDA out of its own process, vLLM inspects a new model in another. On a CPU that only repeats imports."""
    from vllm.model_executor.models import registry

    original, registry._run_in_subprocess = registry._run_in_subprocess, lambda inspect: inspect()
    try:
        yield
    finally:
        registry._run_in_subprocess = original


def accept_flat_siglip_names() -> None:
    """transformers now saves a new Gemma 3 without the level `vision_model` that vLLM and the published files have."""
    from vllm.model_executor.models.gemma3_mm import Gemma3ForConditionalGeneration

    for part in ("embeddings", "encoder", "post_layernorm"):
        renamed = {f"vision_tower.{part}.": f"vision_tower.vision_model.{part}."}
        Gemma3ForConditionalGeneration.hf_to_vllm_mapper.orig_to_new_substr.update(renamed)


def prefers_unusable_attention() -> bool:
    """On a B200, vLLM takes FlashInfer's attention even where it has found that FlashInfer cannot compile."""
    from vllm.platforms import current_platform
    from vllm.utils.flashinfer import has_flashinfer

    return current_platform.is_device_capability_family(100) and not has_flashinfer()


def report_tokens(llm: Any, report: Callable[[int], None]) -> None:
    """Calls `report` with the number of tokens that each of the engine's steps has drawn."""
    processor = llm.llm_engine.output_processor
    process = processor.process_outputs

    def process_outputs(outputs: list[Any], **options: Any) -> Any:
        report(sum(len(output.new_token_ids) for output in outputs))
        return process(outputs, **options)

    processor.process_outputs = process_outputs


def has_passes_left(llm: Any) -> bool:
    """Whether a pass is under way, or the model runner has yet to be told of requests that have ended.

    On a GPU, vLLM starts a pass before it has read the last one's tokens, so one may outlast the last sample.
    """
    core = llm.llm_engine.engine_core.engine_core
    return bool(core.batch_queue) or core.scheduler.has_finished_requests()


def weights_in_use(worker: Any) -> Named:
    """Yields what the model computes with. A weight that a CPU has repacked cannot be read, so it is applied."""
    for path, module in worker.model_runner.get_model().named_modules():
        is_repacked = getattr(module, "cpu_linear", torch.nn.functional.linear) is not torch.nn.functional.linear
        for name, parameter in module.named_parameters(path, recurse=False):
            if parameter.numel() and parameter.is_floating_point():
                # Some of a CPU's kernels widen the bias after it has been rounded.
                parameter = parameter.to(module.weight.dtype) if is_repacked else parameter
                is_padded = hasattr(module, "shard_indices")  # to a round number of tokens
                yield name, parameter[: module.shard_indices.num_org_elements] if is_padded else parameter
        if is_repacked:
            width = getattr(module, "embedding_dim", None) or getattr(module, "input_size_per_partition", None)
            inputs = torch.randn(PROBE_ROWS, width or module.input_size, generator=torch.Generator().manual_seed(0))
            outputs = module.cpu_linear(inputs.to(module.weight.dtype), module.weight, None)
            yield f"{path}.weight (repacked)" if module.weight.numel() else f"{path}.weight", outputs.T


@dataclass(frozen=True)
class AttentionGroup:
    """Layers that share one table of cache blocks, and one description of a batch."""

    layers: list[str]
    builder: Any

    @property
    def block_size(self) -> int:
        return self.builder.block_size

    def describe(self, batch: Any, query_starts: Tensor, lengths: Tensor, block_table: Tensor) -> Any:
        """Other queries for the cache that `batch` writes."""
        from vllm.v1.attention.backend import CommonAttentionMetadata

        common = CommonAttentionMetadata(
            query_start_loc=query_starts,
            query_start_loc_cpu=query_starts,
            seq_lens=lengths,
            num_reqs=len(lengths),
            num_actual_tokens=int(query_starts[-1]),
            max_query_len=batch.max_query_len,
            max_seq_len=batch.max_seq_len,
            block_table_tensor=block_table,
            slot_mapping=batch.slot_mapping,
        )
        return self.builder.build(common_prefix_len=0, common_attn_metadata=common)


def plain_attention_groups(worker: Any) -> list[AttentionGroup]:
    """Returns none unless each token has just one input, and they meet only in the CPU's plain causal attention."""
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    runner = worker.model_runner
    if type(runner) is not CPUModelRunner:
        return []
    if runner.enable_prompt_embeds or runner.lookback_token_ids is not None:
        return []
    if runner.supports_mm_inputs and (runner.is_mm_prefix_lm or getattr(runner.get_model(), "use_deepstack", False)):
        return []
    groups = [group for of_one_cache in runner.attn_groups for group in of_one_cache]
    if any(group.backend is not CPUAttentionBackend for group in groups):
        return []
    return [AttentionGroup(group.layer_names, group.get_metadata_builder()) for group in groups]


def map_keys_and_values(worker: Any, change: Callable[[Tensor], Tensor]) -> None:
    """Applies `change` to them on their way into the cache. Some models call attention in a way that skips hooks."""

    def update(write: Callable[..., None], layer: Any, keys: Tensor, values: Tensor, *where: Tensor) -> None:
        write(layer, change(keys), change(values), *where)

    for layer in worker.compilation_config.static_forward_context.values():
        if hasattr(getattr(layer, "impl", None), "do_kv_cache_update"):
            layer.impl.do_kv_cache_update = partial(update, layer.impl.do_kv_cache_update)


# `LLM.collective_rpc` runs the patches below on each of vLLM's workers.


def ignore_absent_head(worker: Any) -> None:
    """A tied head is always sent. Some of vLLM's models, such as Gemma 2, have none and would refuse it."""
    model = worker.model_runner.get_model()
    if not any(name.endswith("lm_head") for name, _ in model.named_modules(remove_duplicate=False)):
        load = model.load_weights
        model.load_weights = lambda weights: load(item for item in weights if item[0] != "lm_head.weight")


def reload_gpt_oss(worker: Any) -> None:
    """gpt-oss copies its sinks and its stacked experts straight into parameters, which a reload has swapped out.

    So the sinks are kept in place, and the experts are handed over one by one, which goes through their loader.
    """
    from vllm.model_executor.model_loader.reload import meta

    def unstacked(weights: Named) -> Named:
        for name, tensor in weights:
            layer, _, kind = name.partition(".mlp.experts.")
            if kind in GPT_OSS_EXPERTS:
                yield from ((f"{layer}.mlp.experts.{n}.{GPT_OSS_EXPERTS[kind]}", one) for n, one in enumerate(tensor))
            else:
                yield name, tensor

    if worker.model_config.hf_config.model_type == "gpt_oss":
        meta.SKIP_TENSORS.add("sinks")
        meta.SKIP_LOAD_TENSORS.add("sinks")
        model = worker.model_runner.get_model()
        load = model.load_weights
        model.load_weights = lambda weights: load(unstacked(weights))


def repack_experts(worker: Any) -> None:
    """For a CPU. vLLM packs experts for its kernel at the first load only, and would then read plain ones as packed."""

    def process_and_pack(process: Callable[[Any], None], layer: Any) -> None:
        process(layer)
        layer.quant_method.moe_kernel.fused_experts.process_weights_after_loading(layer)

    for module in worker.model_runner.get_model().modules():
        if hasattr(module, "w13_weight"):
            method = module.quant_method
            method.process_weights_after_loading = partial(process_and_pack, method.process_weights_after_loading)


def rotate_latent_queries_in_torch(worker: Any) -> None:
    """For a CPU. Latent attention rotates a slice of each head, and the CPU's kernel gets such a slice wrong."""
    for module in worker.model_runner.get_model().modules():
        if hasattr(module, "kv_lora_rank") and (rotary := getattr(module, "rotary_emb", None)):
            rotary.forward = rotary.forward_native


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


def attend_within_images(worker: Any) -> None:
    """For a CPU, whose attention ignores that Gemma 3's image tokens see all of their image, and raises no error.

    The kernel takes causal and other sequences side by side. So each image, and each text around it, becomes one.
    """

    def build(original: Callable[..., Any], common_prefix_len: int, common_attn_metadata: Any, **options: Any) -> Any:
        batch, stretches = common_attn_metadata, []
        for sample, (first, last) in enumerate(pairwise(batch.query_start_loc.tolist())):
            length = int(batch.seq_lens[sample])
            cached, images = length - (last - first), (batch.mm_req_doc_ranges or {}).get(sample, [])
            ends = {end + 1 for _, end in images}
            cuts = {cut for cut in (*ends, *(start for start, _ in images)) if cached < cut < length}
            stretches += [(sample, first + end - cached, end, end not in ends) for end in sorted({*cuts, length})]
        samples, query_ends, lengths, is_causal = map(torch.tensor, zip(*stretches, strict=True))
        if not is_causal.all():
            starts = torch.nn.functional.pad(query_ends, (1, 0)).int()
            batch = replace(
                batch,
                query_start_loc=starts,
                query_start_loc_cpu=starts,
                seq_lens=lengths.int(),
                num_reqs=len(samples),
                block_table_tensor=batch.block_table_tensor[samples],
                causal=is_causal.int(),
            )
        return original(common_prefix_len, batch, **options)

    if getattr(worker.model_runner, "is_mm_prefix_lm", False):
        for group in (group for of_one_cache in worker.model_runner.attn_groups for group in of_one_cache):
            builder = group.get_metadata_builder()
            builder.build = partial(build, builder.build)


PATCHES = (ignore_absent_head, reload_gpt_oss)
CPU_PATCHES = (repack_experts, rotate_latent_queries_in_torch, allow_chunked_prefill, attend_within_images)
