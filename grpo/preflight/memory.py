"""How much memory a run will take at its peak.

The constants are fitted to CPU runs of SmolLM2-135M and 360M, and to a learner's steps on an H200.
`python -m benchmarks.memory` compares the estimate with a run.
"""

import math
from collections import Counter
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import psutil
import torch

from grpo.cluster.placement import Machine
from grpo.config.training import LoraSettings
from grpo.learner.checkpoint import FILE_ELEMENTS
from grpo.learner.compat import attention_implementation
from grpo.learner.fused_layers import fuses, is_fusable_mlp
from grpo.learner.head import CPU_TILE_ELEMENTS
from grpo.learner.loading import caps_attention_logits
from grpo.learner.models import problem_in_config
from grpo.learner.packing import token_budget
from grpo.preflight.shape import Shape, measure_shape, meta_model_of
from grpo.preflight.types import Plan, count_prompts
from rollout_workers.types import Phase, Turns
from rollout_workers.vision import FEATURE_CACHE_BYTES
from rollout_workers.vllm_engine import GIB, kv_cache_bytes

# Python, torch and the libraries in main memory; CUDA's context and kernels on a GPU.
PROCESS = {"cpu": 0.6 * GIB, "cuda": 1.0 * GIB}
FORKED_PROCESS = 0.4 * GIB  # on one machine's CPU, where the actors share their imports
GPU_SLACK = 0.13  # of a learner's tensors: what torch's allocator reserves beyond them
ENGINE_WORKSPACE = 1.5 * GIB  # on a GPU: activations and CUDA graphs
DRIVER = 1.1 * GIB  # with Ray's daemons and a reward's process
FUSED_IN_VLLM = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}  # each shares the other's tensor


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device, by what they hold."""

    learner: dict[str, float]  # each rank
    worker: dict[str, float]  # each of an engine's devices
    everything: float  # all processes together, on a CPU

    @property
    def learning(self) -> float:
        return sum(self.learner.values())

    @property
    def sampling(self) -> float:
        return sum(self.worker.values())

    def learner_in(self, phase: Phase) -> float:
        """What a rank that is idle keeps on a shared GPU."""
        state = ["weights"] * (phase >= Phase.SYNC) + ["reference", "teacher", "optimiser"] * (phase == Phase.LEARN)
        return sum(self.learner[part] for part in ("process", *state))

    def engine_in(self, phase: Phase) -> float:
        if phase == Phase.LEARN:
            return self.worker["process"]
        return self.sampling - self.worker["cache"] * (phase == Phase.SYNC)

    def shared(self, turns: Turns | None) -> float:
        """The peak on a shared GPU. It comes in learning, in sampling or in a sync."""
        if not turns:
            return self.learning + self.sampling
        sync = self.learner_in(max(turns.learner, Phase.SYNC)) + self.engine_in(Phase.SYNC) + self.worker["bucket"]
        return max(self.learning + self.engine_in(turns.engine), self.sampling + self.learner_in(turns.learner), sync)


def sampler_bytes(plan: Plan) -> int:
    """For each sample that vLLM is drawing: its logits and their copies, in float32."""
    return 4 * 4 * plan.model.config.vocab_size


def engine_workspace(plan: Plan, concurrency: int) -> float:
    """On a GPU."""
    return ENGINE_WORKSPACE + concurrency * sampler_bytes(plan)


def bucket_bytes(plan: Plan) -> int:
    size = getattr(torch, plan.engine_spec.dtype).itemsize
    return int(min(plan.shape.total * size, max(plan.config.sync.bucket_mib * 2**20, plan.shape.largest_unit * size)))


def object_store_bytes(plan: Plan) -> int:
    """Ray frees a bucket only in the background, and vLLM holds on to the embeddings' until the sync ends."""
    return 3 * bucket_bytes(plan) if plan.engine_spec.transport == "object-store" else 0


def samples_bytes(plan: Plan) -> int:
    """What samples of full length take in Ray's object store. An evaluation's are copied once, for its drift."""
    config, retries = plan.config, plan.config.algorithm.dynamic_sampling
    batches = (1 + config.max_staleness) * (1 + retries.enabled * retries.max_retries)
    batches += 1  # the driver puts a batch together, and the learner gets a copy
    training = batches * config.train.prompts_per_step * plan.sampling.bytes_per_group
    evaluation = 2 * count_prompts(plan.held_out) * plan.eval_sampling.bytes_per_group
    if not plan.code.environments:
        return training + evaluation
    # The driver adds the episodes' contexts. Forks would take more, and what does not fit goes to disk.
    contexts = 4 * config.train.prompts_per_step * plan.sampling.samples * plan.engine_spec.max_length
    return 2 * plan.max_turns * (training + evaluation) + contexts


def samples_room(wanted: int) -> int:
    """The store takes memory only as it fills, but Ray refuses one that could take it all. The rest goes to disk."""
    return min(wanted, psutil.virtual_memory().available // 4)


def estimate(plan: Plan) -> Estimate:
    learner, worker, placement = _learner(plan), _worker(plan), plan.placement
    devices = placement.workers * plan.config.rollout.tensor_parallel
    return Estimate(learner, worker, placement.ranks * sum(learner.values()) + devices * sum(worker.values()) + DRIVER)


def main_memory(plan: Plan, need: Estimate, machine: Machine) -> dict[str, float]:
    """Bytes on one machine of a run on GPUs, if it gets the driver and as many other processes as it can take."""
    placement, ranks = plan.placement, min(plan.placement.ranks, machine.gpus)
    devices = placement.workers * plan.config.rollout.tensor_parallel
    engines = min(devices, machine.gpus - (0 if placement.shares_gpus else ranks))
    parts = {}
    if turns := plan.engine_spec.turns:  # torch keeps pinned memory for reuse, so the two add up
        parts["offloaded learner"] = ranks * (need.learner_in(Phase.LEARN) - need.learner_in(turns.learner))
        parts["offloaded engines"] = engines * _offloaded_engine(plan) * (turns.engine == Phase.LEARN)
    return parts | {
        "loading and saving": ranks * 4 * min(FILE_ELEMENTS, plan.shape.total),
        "processes": (ranks + engines) * PROCESS["cpu"] + DRIVER + object_store_bytes(plan),
    }


def _offloaded_engine(plan: Plan) -> int:
    """A sleeping vLLM pins a copy of each weight tensor by itself, and torch rounds each up to a power of two."""
    size = getattr(torch, plan.engine_spec.dtype).itemsize
    if plan.engine != "vllm":
        return plan.shape.total * size
    tensors = Counter[tuple[str, ...]]()
    for name, parameter in meta_model_of(plan.model).named_parameters():
        tensors[tuple(FUSED_IN_VLLM.get(part, part) for part in name.split("."))] += parameter.numel() * size
    tensors["the sampler's counts",] = 4 * plan.engine_spec.concurrency * plan.model.config.vocab_size
    return sum(2 ** (each - 1).bit_length() for each in tensors.values())


def _learner(plan: Plan) -> dict[str, float]:
    config, shape, device = plan.config, plan.shape, plan.engine_spec.device
    ranks, size, kl = plan.placement.ranks, getattr(torch, plan.engine_spec.dtype).itemsize, config.algorithm.kl
    frozen = _frozen_bytes(shape, size)
    weights = frozen + 4 * shape.trained if config.lora.rank else 4 * shape.total
    reference = 0
    if kl.needs_reference or config.eval.drift:
        if plan.reference:
            reference = _frozen_bytes(measure_shape(plan.reference, LoraSettings()), size)
        elif not config.lora.starts_as_its_base(plan.model.adapter or (plan.train and config.warm_up_steps)):
            reference = weights if config.algorithm.reference.refresh_every else frozen
    teacher = measure_shape(plan.teacher, LoraSettings()) if plan.teacher else None
    frozen_ends = bool(config.lora.rank) and not config.lora.modules_to_save  # the embeddings and the head
    model = meta_model_of(plan.model)
    packs = config.learner.prefix_tree and not problem_in_config(model, plan.engine_spec.max_length)
    pair = _bytes_per_token_pair(plan, model, packs, size)
    tokens, is_one_pass = _tokens_in_a_pass(plan, packs, is_sparse=not pair)
    kept, layer = _activations(plan, size, any(map(is_fusable_mlp, model.modules())))
    tiles = _tiles(plan, model)
    # The tiles are freed before the layers' backward pass, which ends in a second gradient of the embeddings.
    activations, head = tokens * kept + max(0, tokens * layer - tiles), 4 * _head_size(plan) * (not frozen_ends)
    if is_one_pass:  # the layers' gradients take the place of their activations
        activations = max(tokens * layer, activations - (4 * shape.trained - head))
    sampled = config.train.prompts_per_step * config.rollout.group_size * config.rollout.max_new_tokens * plan.max_turns
    tables = 4 * sampled * (2 / ranks + config.algorithm.kl_before_baseline + config.thins)  # see `Reference`
    parts = {
        "weights": weights / ranks,
        "reference": reference / ranks,
        "teacher": _frozen_bytes(teacher, size) / ranks if teacher else 0,
        "gradients": 4 * shape.trained / ranks,
        "optimiser": 8 * shape.trained / ranks,
        "activations": max(activations, head - tiles) + tables,
        "attention": tokens**2 * pair,
        "logits": tiles or _chunks(plan, size, frozen_ends),
    }
    if plan.engine_spec.vision:
        parts["images"] = _images(plan, size, tokens)
    if ranks > 1:  # the embeddings and the head with their gradients, two layers, and the buffers they travel in
        outside = shape.outside * (size * (1 + bool(reference)) + (size + 4) * (not frozen_ends))
        parts["gathered"] = outside + shape.layer * (4 * size + 4)
        parts["gathered"] += size * (teacher.outside + 2 * teacher.layer) if teacher else 0
    return parts | {"allocator": GPU_SLACK * sum(parts.values()) * (device == "cuda"), "process": _process(plan)}


def _images(plan: Plan, size: int, trained_tokens: int) -> float:
    """One layer of the tower on the largest image, and what is kept: for a backward pass, or in the cache."""
    whole, tower, vision = plan.model.whole_config, plan.model.whole_config.vision_config, plan.engine_spec.vision
    assert vision
    images = [image for one in plan.train + plan.held_out for prompt in one.prompts for image in prompt.images]
    tokens = {image.digest: image.stop - image.start for image in images}
    if per_tile := getattr(whole, "mm_tokens_per_image", None):
        patches = (tower.image_size // tower.patch_size) ** 2 / per_tile  # for each token
    else:
        patches = (getattr(whole, "scale_factor", None) or tower.spatial_merge_size) ** 2
    states = 4 * patches * tower.hidden_size
    layer = max(tokens.values(), default=0) * (6 * states + 2 * size * patches * tower.intermediate_size)
    if vision.trained == "all":
        return 3 * layer + trained_tokens * states * (getattr(tower, "depth", 0) or tower.num_hidden_layers)
    kept = states if vision.trained == "projector" else size * plan.model.config.hidden_size
    return layer + min(FEATURE_CACHE_BYTES, kept * sum(tokens.values()))


def _process(plan: Plan) -> float:
    placement = plan.placement
    is_forked = placement.device == "cpu" and not placement.is_cluster and placement.learner == placement.worker
    return FORKED_PROCESS if is_forked else PROCESS[placement.device]


def _head_size(plan: Plan) -> int:
    return plan.model.config.vocab_size * plan.model.config.hidden_size


def _tiles(plan: Plan, model: Any) -> int:
    """The logits of a head that is read in tiles, or 0 if it is not: see `Policy.forward`."""
    config, is_capped = plan.config, getattr(plan.model.config, "final_logit_softcapping", None)
    compares = config.algorithm.kl.needs_full_vocabulary or (config.teacher and config.teacher.is_exact)
    has_bias = getattr(model.get_output_embeddings(), "bias", None) is not None
    if compares or has_bias or is_capped or config.algorithm.entropy_bonus or plan.sampling.returns_kept:
        return 0
    tile = config.learner.logit_chunk_tokens * plan.model.config.vocab_size
    return 4 * 4 * (min(tile, CPU_TILE_ELEMENTS) if plan.placement.device == "cpu" else tile)


def _chunks(plan: Plan, size: int, frozen_head: bool) -> int:
    """The copies of a chunk of logits that are held at once, the head's gradient for it, and their sum so far."""
    config, kl = plan.config, plan.config.algorithm.kl
    # An exact KL adds the reference's logits, and more if it has a gradient.
    has_exact_loss = kl.is_exact or (config.teacher and config.teacher.is_exact)
    copies = 8 if has_exact_loss else 6 if kl.needs_full_vocabulary or plan.teacher else 5
    widened = (4 if frozen_head else 8) * (config.model.float32_head and size < 4)  # a copy, and its gradient
    head = ((size if frozen_head else 4 + 2 * size) + widened) * _head_size(plan)
    return 4 * copies * config.learner.logit_chunk_tokens * plan.model.config.vocab_size + head


def _frozen_bytes(shape: Shape, size: int) -> int:
    return 4 * shape.total - (4 - size) * shape.linear


def _tokens_in_a_pass(plan: Plan, packs: bool, is_sparse: bool) -> tuple[int, bool]:
    """The most tokens in a pass, and whether one pass is sure to hold an update's.

    An episode is never split. At worst each of its turns is a fork, which a tree joins and a plain pass does not.
    """
    config, device, turns = plan.config, plan.engine_spec.device, plan.max_turns
    groups, ranks = math.ceil(config.train.prompts_per_step / config.train.minibatches), plan.placement.ranks
    context, new_tokens = plan.engine_spec.max_length, config.rollout.max_new_tokens
    if not packs:
        return turns * context, False
    longest = context + (turns - 1) * new_tokens
    sparse_model = plan.model.config if is_sparse else None
    budget = token_budget(config.learner, device, config.rollout.group_size * new_tokens, turns, sparse_model)
    update = groups * config.rollout.group_size * longest
    if plan.train and not plan.code.environments:  # a group has one prompt, and all prompts one opening
        prompts = [prompt.token_ids for each in plan.train for prompt in each.prompts]
        columns = zip(*prompts[:: len(prompts) // 1000 + 1], strict=False)
        image = plan.engine_spec.vision and (plan.engine_spec.vision.placeholder,)  # equal tokens, but other images
        opening = len(list(takewhile(lambda tokens: len(set(tokens)) == 1 and tokens[:1] != image, columns)))
        update = opening + groups * (max(map(len, prompts)) - opening + config.rollout.group_size * new_tokens)
    worked = config.supervised.batch_size * plan.worked.longest if config.supervised else 0
    if not plan.train and worked:
        update, longest = worked, plan.worked.longest
    is_one_pass = ranks == 1 and update <= budget and not (plan.train and worked)
    return max(longest, min(budget, max(update, worked) // ranks)), is_one_pass


def _bytes_per_token_pair(plan: Plan, model: Any, packs: bool, size: int) -> int:
    """What grows with the square of a pass's tokens: a dense mask, and eager attention's scores for each head."""
    heads = getattr(plan.model.config, "num_attention_heads", 0)
    is_capped = caps_attention_logits(plan.model.whole_config)
    if not heads or not (is_capped or attention_implementation(model) == "eager"):
        return size if packs and not plan.config.learner.sparse_attention else 0
    # For its backward pass, a layer keeps the softmax in float32, any rounded copy of that, and the cap's tanh.
    kept = 4 + size * (size < 4) + size * is_capped
    recomputes = plan.config.learner.recomputes(plan.engine_spec.device)
    return size + heads * (16 if recomputes else plan.shape.layers * kept + 8)


def _activations(plan: Plan, size: int, is_fusable: bool) -> tuple[float, float]:
    """For each token: what all layers keep for the backward pass, and what that pass adds in one layer."""
    config, model, device = plan.config, plan.model.config, plan.engine_spec.device
    hidden = model.hidden_size
    if experts := getattr(model, "num_experts_per_tok", None):
        inner = experts * (getattr(model, "moe_intermediate_size", None) or model.intermediate_size)
    else:  # from the sizes themselves, which configs name in many ways
        inner = max(hidden, (plan.shape.layer // hidden - 2.5 * hidden) / 3)
    layer = size * (4 * inner + 5 * hidden) + 4 * 6 * hidden  # norms and the residual stream are float32
    kept = 4 * hidden if config.learner.recomputes(device) else layer
    if is_fusable and not experts and not config.lora.rank and fuses(config.learner, device, plan.engine_spec.dtype):
        kept -= 4 * 2 * inner  # the MLP's activation and product
    return plan.shape.layers * kept, 1.5 * layer


def _worker(plan: Plan) -> dict[str, float]:
    spec, on_cpu = plan.engine_spec, plan.engine_spec.device == "cpu"
    size, model = getattr(torch, spec.dtype).itemsize, plan.model.config
    # On a CPU, vLLM keeps a repacked copy of a tied head.
    second_head = _head_size(plan) * (on_cpu and getattr(model, "tie_word_embeddings", False))
    weights = (plan.shape.total + second_head) * size / spec.tensor_parallel
    # A sync on a CPU adds copies for repacking, memory that the allocator keeps, and a second bucket in Ray.
    repacking = 3 * plan.shape.largest_unit * size + weights / 3 + bucket_bytes(plan)
    return {
        "weights": weights,
        "cache": kv_cache_bytes(model, spec) if hasattr(model, "num_attention_heads") else 0,
        "bucket": bucket_bytes(plan),
        "workspace": 0.35 * GIB + repacking if on_cpu else engine_workspace(plan, spec.concurrency),
        "process": _process(plan),
    } | ({"images": _images(plan, size, 0)} if spec.vision else {})
