"""How much memory a run will take at its peak. docs/scaling.md compares the estimate with measurements."""

import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from grpo.cluster.placement import Machine
from grpo.config.training import LoraSettings
from grpo.learner.checkpoint import FILE_ELEMENTS
from grpo.learner.compat import attention_implementation
from grpo.learner.fused_layers import fuses, is_fusable_mlp
from grpo.learner.loading import caps_attention_logits
from grpo.learner.models import problem_in_config
from grpo.learner.packing import token_budget
from grpo.preflight.plan import Plan, count_prompts
from grpo.preflight.shape import ENGINE_WORKSPACE, Shape, measure_shape, meta_model_of
from rollout_workers.vllm_engine import GIB, kv_cache_bytes

# Python, torch and the libraries in main memory; CUDA's context and kernels on a GPU.
PROCESS = {"cpu": 0.6 * GIB, "cuda": 1.0 * GIB}
DRIVER = 1.2 * GIB  # with Ray's daemons and a reward's process
FUSED_IN_VLLM = {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj"}  # each shares the other's tensor


@dataclass(frozen=True)
class Estimate:
    """Bytes on one device, by what they hold."""

    learner: dict[str, float]  # each rank
    worker: dict[str, float]  # each of an engine's devices
    everything: float  # all processes together, on a CPU

    @property
    def shared(self) -> float:
        """On a GPU where the two take turns: the larger of them, or the weights of both during a sync."""
        learner, worker = sum(self.learner.values()), sum(self.worker.values())
        sync = self.learner["weights"] + self.worker["weights"] + 2 * self.worker["bucket"] + 2 * self.worker["process"]
        return max(learner + self.worker["process"], worker + self.learner["process"], sync)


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
    batches += config.rollout.in_flight  # the driver then puts a batch together, and the learner gets a copy
    training = batches * config.train.prompts_per_step * plan.sampling.bytes_per_group
    evaluation = 2 * count_prompts(plan.held_out) * plan.eval_sampling.bytes_per_group
    if not plan.scorer.environments:
        return training + evaluation
    # The driver adds the episodes' contexts. Forks would take more, and what does not fit goes to disk.
    contexts = 4 * config.train.prompts_per_step * plan.sampling.samples * plan.engine_spec.max_length
    return 2 * plan.max_turns * (training + evaluation) + contexts


def samples_room(wanted: int) -> int:
    """The store takes memory only as it fills, but Ray refuses one that could take it all. The rest goes to disk."""
    return min(wanted, psutil.virtual_memory().available // 4)


def estimate(plan: Plan) -> Estimate:
    learner, worker, config = _learner(plan), _worker(plan), plan.config
    devices = config.rollout.workers * config.rollout.tensor_parallel
    return Estimate(
        learner, worker, config.learner.workers * sum(learner.values()) + devices * sum(worker.values()) + DRIVER
    )


def main_memory(plan: Plan, machine: Machine) -> dict[str, float]:
    """Bytes on one machine of a run on GPUs, if it gets the driver and as many other processes as it can take."""
    config, rollout = plan.config, plan.config.rollout
    ranks = min(config.learner.workers, machine.gpus)
    engines = min(
        rollout.workers * rollout.tensor_parallel, machine.gpus - (0 if plan.placement.shares_gpus else ranks)
    )
    parts = {}
    if plan.placement.shares_gpus:  # torch keeps pinned memory for reuse, so the two add up although they take turns
        learner = _learner(plan)
        state = learner["weights"] + learner["optimiser"] + learner["reference"] * config.algorithm.kl.needs_reference
        state += learner["teacher"]
        parts = {"offloaded learner": ranks * state, "offloaded engines": engines * _offloaded_engine(plan)}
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
    return sum(2 ** (each - 1).bit_length() for each in tensors.values())


def _learner(plan: Plan) -> dict[str, float]:
    config, shape, device = plan.config, plan.shape, plan.engine_spec.device
    ranks, size, kl = config.learner.workers, getattr(torch, plan.engine_spec.dtype).itemsize, config.algorithm.kl
    frozen = _frozen_bytes(shape, size)
    weights = frozen + 4 * shape.trained if config.lora.rank else 4 * shape.total
    reference = 0
    if kl.needs_reference or config.eval.drift:
        if plan.reference:
            reference = _frozen_bytes(measure_shape(plan.reference, LoraSettings()), size)
        elif not config.lora.starts_as_its_base(plan.model.adapter):
            reference = weights if config.algorithm.reference.refresh_every else frozen
    teacher = measure_shape(plan.teacher, LoraSettings()) if plan.teacher else None
    head = plan.model.config.vocab_size * plan.model.config.hidden_size
    frozen_ends = bool(config.lora.rank) and not config.lora.modules_to_save  # the embeddings and the head
    model = meta_model_of(plan.model)
    packs = config.learner.prefix_tree and not problem_in_config(model, plan.engine_spec.max_length)
    pair = _bytes_per_token_pair(plan, model, packs, size)
    tokens = _tokens_in_a_pass(plan, packs, is_sparse=not pair)
    # The copies of a chunk that are held at once. An exact KL adds the reference's, and more if it has a gradient.
    has_exact_loss = kl.is_exact or (config.teacher and config.teacher.is_exact)
    logit_copies = 9 if has_exact_loss else 7 if kl.needs_full_vocabulary or teacher else 5
    widened = (4 if frozen_ends else 8) * (config.model.float32_head and size < 4)  # a copy, and its gradient
    parts = {
        "weights": weights / ranks,
        "reference": reference / ranks,
        "teacher": _frozen_bytes(teacher, size) / ranks if teacher else 0,
        "gradients": 4 * shape.trained / ranks,
        "optimiser": 8 * shape.trained / ranks,
        "activations": _activations(plan, tokens, size, any(map(is_fusable_mlp, model.modules()))),
        "attention": tokens**2 * pair,
        # The head's gradient for one chunk, and their sum so far.
        "logits": 4 * logit_copies * config.learner.logit_chunk_tokens * plan.model.config.vocab_size
        + ((size if frozen_ends else 4 + 2 * size) + widened) * head,
        "process": PROCESS[device],
    }
    if ranks > 1:  # the embeddings and the head with their gradients, two layers, and the buffers they travel in
        outside = shape.outside * (size * (1 + bool(reference)) + (size + 4) * (not frozen_ends))
        parts["gathered"] = outside + shape.layer * (4 * size + 4)
        parts["gathered"] += size * (teacher.outside + 2 * teacher.layer) if teacher else 0
    return parts


def _frozen_bytes(shape: Shape, size: int) -> int:
    return 4 * shape.total - (4 - size) * shape.linear


def _tokens_in_a_pass(plan: Plan, packs: bool, is_sparse: bool) -> int:
    """An episode is never split. At worst each of its turns is a fork, which a tree joins and a plain pass does not."""
    config, device, turns = plan.config, plan.engine_spec.device, plan.max_turns
    samples = math.ceil(config.train.prompts_per_step / config.train.minibatches) * config.rollout.group_size
    context, new_tokens = plan.engine_spec.max_length, config.rollout.max_new_tokens
    if not packs:
        return turns * context
    longest = context + (turns - 1) * new_tokens
    sparse_model = plan.model.config if is_sparse else None
    budget = token_budget(config.learner, device, config.rollout.group_size * new_tokens, turns, sparse_model)
    return max(longest, min(budget, samples * longest // config.learner.workers))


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


def _activations(plan: Plan, tokens: int, size: int, is_fusable: bool) -> float:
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
    sampled = config.train.prompts_per_step * config.rollout.group_size * config.rollout.max_new_tokens * plan.max_turns
    tables = 4 * sampled * (2 / config.learner.workers + config.algorithm.kl.before_baseline)  # see `Batch.allocate`
    return tokens * (plan.shape.layers * kept + 2 * layer) + tables


def _worker(plan: Plan) -> dict[str, float]:
    spec, on_cpu = plan.engine_spec, plan.engine_spec.device == "cpu"
    size, model = getattr(torch, spec.dtype).itemsize, plan.model.config
    # On a CPU, vLLM keeps a repacked copy of a tied head.
    second_head = model.vocab_size * model.hidden_size * (on_cpu and getattr(model, "tie_word_embeddings", False))
    weights = (plan.shape.total + second_head) * size / spec.tensor_parallel
    # A sync on a CPU adds copies for repacking, memory that the allocator keeps, and a second bucket in Ray.
    repacking = 3 * plan.shape.largest_unit * size + weights / 3 + bucket_bytes(plan)
    return {
        "weights": weights,
        "cache": kv_cache_bytes(model, spec) if hasattr(model, "num_attention_heads") else 0,
        "bucket": bucket_bytes(plan),
        "workspace": 0.35 * GIB + repacking if on_cpu else ENGINE_WORKSPACE,
        "process": PROCESS[spec.device],
    }
