"""The policy and its reference: loaded, tried, adapted and sharded as a run's settings ask."""

from pathlib import Path
from typing import Any

import torch

from grpo.learner.attention import allow_sparse_attention
from grpo.learner.compatibility import check_head, takes_sparse_attention, tree_obstacle
from grpo.learner.loading import Network, recompute_activations, settle, trial_model
from grpo.learner.lora import add_adapter
from grpo.learner.matmul import use_onednn
from grpo.learner.policy import Policy
from grpo.learner.ranks import Ranks
from grpo.learner.reading import Parts, open_model
from grpo.learner.records import LearnerSpec
from grpo.learner.state import load_adapter


class Models:
    def __init__(self, spec: LearnerSpec, ranks: Ranks) -> None:
        self.spec, self.ranks, self.dtype = spec, ranks, getattr(torch, spec.dtype)
        self.obstacle: str | None = None
        self._is_sparse: dict[str, bool] = {}  # for each folder that has been tried
        if spec.reference:  # now, even if only an evaluation will load it
            self._open(spec.reference)
        model, parts = self._open(spec.model)
        if spec.lora.rank:
            add_adapter(model, spec.lora, spec.train.seed, spec.adapter)
        if spec.settings.recomputes(spec.device):
            recompute_activations(model)
        self.policy = self._policy(settle(model, parts, ranks, self.dtype))
        if spec.adapter:
            load_adapter(Path(spec.adapter), model)
        embeddings = model.get_input_embeddings()
        if spec.device == "cpu" and not ranks.mesh and embeddings.weight is model.get_output_embeddings().weight:
            embeddings.sparse = True  # its few rows are then added to the head's gradient, in place
        self.reference = self.starting_reference() if spec.algorithm.kl.needs_reference else None

    def starting_reference(self) -> Policy:
        spec = self.spec
        if spec.lora.starts_as_its_base(spec.adapter) and not spec.reference:
            return self._policy(self.policy.network, without_adapter=True)
        model, parts = self._open(spec.reference or spec.model)
        if adapter := None if spec.reference else spec.adapter:
            add_adapter(model, spec.lora, spec.train.seed, adapter)
        moves = bool(spec.algorithm.reference.refresh_every)
        network = settle(model.requires_grad_(False), parts, self.ranks, self.dtype, keep_exact=moves)
        if adapter:
            load_adapter(Path(adapter), model)
        return self._policy(network)

    def release(self) -> None:
        for policy in filter(None, (self.policy, self.reference)):
            policy.network.release()

    def _open(self, folder: str) -> tuple[Any, Parts]:
        spec = self.spec
        model, parts = open_model(folder, spec.trust_remote_code)
        if folder not in self._is_sparse:
            check_head(trial := trial_model(model, spec.device))
            if spec.settings.prefix_tree:
                self.obstacle = self.obstacle or tree_obstacle(trial, spec.max_length)
            wanted = spec.settings.prefix_tree and spec.settings.sparse_attention and not self.obstacle
            self._is_sparse[folder] = wanted and takes_sparse_attention(trial)
        if self._is_sparse[folder]:
            allow_sparse_attention(model)
        return model, parts

    def _policy(self, network: Network, without_adapter: bool = False) -> Policy:
        if self.spec.device == "cpu" and self.dtype == torch.float32:
            use_onednn(network)
        chunk = self.spec.settings.logit_chunk_tokens
        return Policy(network, self.spec.temperature, self.dtype, chunk, without_adapter)
