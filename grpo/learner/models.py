"""The policy and the frozen models: loaded, checked, adapted and sharded as a run's settings ask.

The learner applies the output head itself and packs samples into prefix trees. Neither is right for every
architecture, so both are first tested against the model's own forward pass.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from grpo.config.algorithm import AlgorithmSettings
from grpo.config.teacher import TeacherSettings
from grpo.config.training import LearnerSettings, LoraSettings, TrainSettings
from grpo.learner.attention import allow_sparse_attention, why_no_flex_attention
from grpo.learner.checkpoint import load_adapter
from grpo.learner.compat import is_recurrent
from grpo.learner.cpu_kernels import use_onednn
from grpo.learner.fused_layers import fuse_layers, fuses
from grpo.learner.loading import (
    Backbone,
    Parts,
    compile_layers,
    fit_vocabulary,
    open_model,
    place_model,
    recompute_activations,
    two_layer_copy,
)
from grpo.learner.lora import add_adapter
from grpo.learner.packing import build_pack
from grpo.learner.policy import Policy
from grpo.learner.ranks import Ranks, local_shard
from grpo.learner.vision import Vision, make_cache, share_frozen_parts
from grpo.types import Trajectory
from rollout_workers.models import fix_long_rope
from rollout_workers.types import Trained, Transport, VisionSpec
from rollout_workers.vision import Processor

TOLERANCE = 1e-3  # on logits and log-probs, in float32


@dataclass(frozen=True)
class LearnerSpec:
    """All that a rank needs to build its learner."""

    model: str
    device: str
    dtype: str
    temperature: float
    max_new_tokens: int
    max_length: int
    algorithm: AlgorithmSettings
    train: TrainSettings
    settings: LearnerSettings
    reference: str | None = None  # the reference's folder, if it is not the model's
    trust_remote_code: bool = False
    lora: LoraSettings = field(default_factory=LoraSettings)
    transport: Transport = "object-store"
    bucket_bytes: int = 2**25
    on_disk_names: bool = True  # whether a sync names tensors as the files do (vLLM) or as the loaded model does
    adapter: str | None = None  # the folder of an adapter to start from
    float32_head: bool = False
    teacher: TeacherSettings | None = None  # with the teacher's folder as its name
    supervised_weight: float = 0.0  # of the worked examples that come with a batch of RL
    vision: VisionSpec | None = None

    @property
    def trained_vision(self) -> Trained:
        return self.vision.trained if self.vision else "none"


class Models:
    def __init__(self, spec: LearnerSpec, ranks: Ranks) -> None:
        self.spec, self.ranks, self.dtype = spec, ranks, getattr(torch, spec.dtype)
        self.no_packing_reason: str | None = None
        self.no_sparse_reason: str | None = None  # why a model's trees fall back to the dense mask
        self._is_sparse: dict[str, bool] = {}  # for each folder whose model has been checked
        self._processor, self.kept_images = Processor(spec.vision) if spec.vision else None, make_cache()
        if spec.reference:  # It is checked now, even if only an evaluation will load it.
            self._open(spec.reference)
        model, parts = self._open(spec.model)
        if spec.lora.rank:
            add_adapter(model, spec.lora, spec.train.seed, spec.adapter)
        if spec.settings.compile:
            compile_layers(model)
        if spec.settings.recomputes(spec.device):
            recompute_activations(model)
        self.policy = self._policy(place_model(model, parts, ranks, self.dtype), spec.model)
        if spec.adapter:
            load_adapter(Path(spec.adapter), model)
        embeddings = model.get_input_embeddings()
        if spec.device == "cpu" and not ranks.mesh and embeddings.weight is model.get_output_embeddings().weight:
            embeddings.sparse = True  # A sparse gradient avoids a second vocabulary × hidden tensor.

    def starting_reference(self) -> Policy:
        """Returns the reference as it was at step 0. For a new adapter, that is the policy with the adapter off."""
        spec = self.spec
        if spec.lora.starts_as_its_base(spec.adapter) and not spec.reference:
            return self._policy(self.policy.backbone, spec.model, without_adapter=True)
        adapter, is_refreshed = None if spec.reference else spec.adapter, bool(spec.algorithm.reference.refresh_every)
        return self.load_frozen(spec.reference or spec.model, adapter, keep_float32=is_refreshed)

    def equals_policy(self, reference: Policy) -> bool:
        """Whether a reference needs no pass of its own, as at the first step and after a refresh. It is a collective.

        The weights themselves are compared, which usually ends at the first tensor.
        """
        if self.spec.reference or self.spec.lora.rank:  # equal weights would not show that they compute alike
            return False
        pairs = zip(self.policy.model.parameters(), reference.model.parameters(), strict=True)
        differs = any(not torch.equal(local_shard(ours), local_shard(theirs).float()) for ours, theirs in pairs)
        return not self.ranks.totals([differs])[0]

    def load_frozen(self, folder: str, adapter: str | None = None, keep_float32: bool = False) -> Policy:
        model, parts = self._open(folder)
        fit_vocabulary(model, len(self.policy.model.get_output_embeddings().weight))
        # A shard belongs to one model, and on a GPU the reference is offloaded apart from the policy.
        if self.spec.vision and folder == self.spec.model and self.spec.device == "cpu" and not self.ranks.mesh:
            share_frozen_parts(model, self.policy.model, self.spec.trained_vision)
        if adapter:
            add_adapter(model, self.spec.lora, self.spec.train.seed, adapter)
        if self.spec.settings.compile:
            compile_layers(model)
        backbone = place_model(model.requires_grad_(False), parts, self.ranks, self.dtype, keep_float32)
        if adapter:
            load_adapter(Path(adapter), model)
        return self._policy(backbone, folder)

    def _open(self, folder: str) -> tuple[Any, Parts]:
        spec = self.spec
        model, parts = open_model(folder, spec.trust_remote_code, spec.trained_vision)
        fix_long_rope(model, spec.max_length)
        if folder not in self._is_sparse:
            small_copy = two_layer_copy(model, spec.device)
            check_head(small_copy)
            if spec.settings.prefix_tree:
                self.no_packing_reason = self.no_packing_reason or why_no_packing(small_copy, spec.max_length)
            wanted = spec.settings.prefix_tree and spec.settings.sparse_attention and not self.no_packing_reason
            problem = _why_no_sparse_attention(small_copy, self.dtype) if wanted else None
            self._is_sparse[folder] = wanted and not problem
            self.no_sparse_reason = self.no_sparse_reason or problem
        if self._is_sparse[folder]:
            allow_sparse_attention(model)
        return model, parts

    def _policy(self, backbone: Backbone, folder: str, without_adapter: bool = False) -> Policy:
        # torch.compile takes oneDNN's product only with weights that never change.
        if self.spec.device == "cpu" and self.dtype == torch.float32 and not self.spec.settings.compile:
            use_onednn(backbone)
        if fuses(self.spec.settings, self.spec.device, self.spec.dtype):
            fuse_layers(backbone)
        chunk = self.spec.settings.logit_chunk_tokens
        kept = self.kept_images if folder == self.spec.model else None
        vision = Vision(backbone.model, self._processor, kept) if self._processor else None
        temperature, float32_head = self.spec.temperature, self.spec.float32_head
        return Policy(backbone, temperature, self.dtype, chunk, without_adapter, float32_head, vision)


@torch.no_grad()
def check_head(model: Any) -> None:
    """Refuses a model whose own logits differ from those that `Policy` computes from its backbone and head."""
    pack = build_pack(_branching_trajectories(model), [0])
    policy = _float32_policy(model)
    ours = policy.logits(policy.hidden_states(pack))
    theirs = model(pack.token_ids[None].to(model.device), use_cache=False).logits[0]
    if ours.shape != theirs.shape or not torch.allclose(ours, theirs.float(), atol=TOLERANCE, rtol=TOLERANCE):
        raise ValueError(
            f"{type(model).__name__} is not supported: it changes its logits in a way that the learner does "
            "not know. Choose another model, or add the change to Policy.logits"
        )


def why_no_packing(model: Any, max_length: int) -> str | None:
    """Returns the reason why a prefix tree would give this model wrong results, or None if there is none."""
    return problem_in_config(model, max_length) or _problem_in_test_pass(model)


def _why_no_sparse_attention(small_copy: Any, dtype: torch.dtype) -> str | None:
    """Not every model passes extra arguments on to its attention. The test changes the model that it is given."""
    return _problem_in_test_pass(small_copy, sparse=True) or why_no_flex_attention(small_copy, dtype)


def problem_in_config(model: Any, max_length: int) -> str | None:
    """Finds what would show only in long sequences, which a short test pass cannot reveal."""
    config = model.config.get_text_config()
    layers = set(getattr(config, "layer_types", None) or [])
    if is_recurrent(model) or layers - {"full_attention", "sliding_attention"}:
        return "it has recurrent, convolutional or chunked layers"
    window = getattr(config, "sliding_window", None)
    if window and window < max_length and (not layers or "sliding_attention" in layers):
        return f"its sliding window of {window} tokens is shorter than the longest sample"
    if not model.is_backend_compatible():  # such a model may add masks or biases by index, not by position
        return "its attention is not transformers' standard one"
    return None


@torch.no_grad()
def _problem_in_test_pass(model: Any, sparse: bool = False) -> str | None:
    trajectories = _branching_trajectories(model)
    policy = _float32_policy(model)
    tree = build_pack(trajectories, range(len(trajectories)))
    alone = [policy.forward(build_pack(trajectories, [member]), 4).logprobs for member in tree.members]
    if sparse:
        allow_sparse_attention(model)
    try:
        together = policy.forward(tree, 4).logprobs
        with policy.sharing(tree.token_ids[:1]):
            with_shared_prefix = policy.forward(tree, 4).logprobs
    except (TypeError, ValueError, RuntimeError, IndexError) as error:
        return f"it does not take a tree's attention mask ({error})"
    if not all(
        torch.allclose(each, torch.cat(alone), atol=TOLERANCE, rtol=0) for each in (together, with_shared_prefix)
    ):
        return "its attention does not follow the mask and positions that it is given"
    return None


def _branching_trajectories(model: Any) -> list[Trajectory]:
    vocabulary = model.get_input_embeddings().num_embeddings
    sequences = [(3, 4, 5, 6, 7), (3, 4, 8, 9, 10), (3, 11, 12, 13, 14)]
    return [Trajectory([t % vocabulary for t in (2, *tokens)], (2, 3, 4, 5), (0.0,) * 4) for tokens in sequences]


def _float32_policy(model: Any) -> Policy:
    return Policy(Backbone(model), temperature=1.0, dtype=torch.float32, chunk=16)
