"""A language model as a function from a pack to the log-probs of its choices, the tokens that were sampled."""

import contextlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from grpo.learner.attention import has_tree_attention, tree_masks
from grpo.learner.cpu_kernels import Linear
from grpo.learner.head import Head, tiled_kl, tiled_logprobs
from grpo.learner.loading import Backbone
from grpo.learner.lora import adapter_off
from grpo.learner.packing import Pack
from grpo.learner.shared_prefix import SharedPrefix
from grpo.learner.vision import Vision
from grpo.objective.kl import exact_kl
from grpo.objective.loss import PolicyOutputs
from rollout_workers.types import BANNED_LOGIT


@dataclass
class Policy:
    backbone: Backbone
    temperature: float
    dtype: torch.dtype
    chunk: int  # the most positions whose logits are held at once
    without_adapter: bool = False
    float32_head: bool = False  # whether the logits escape being rounded to `dtype`
    vision: Vision | None = None  # in a run with images

    def __post_init__(self) -> None:
        self.model: Any = self.backbone.model
        config = self.model.config.get_text_config()
        # Some model families scale or cap their logits. `check_head` refuses a model that does anything else.
        factors = {"logit_scale": 1, "lm_head_multiplier": 1, "logits_scaling": -1}
        self.scale = math.prod((getattr(config, name, None) or 1) ** power for name, power in factors.items())
        self.cap = getattr(config, "final_logit_softcapping", None)
        self.banned = self.vision.banned if self.vision else ()
        self.prefix: SharedPrefix | None = None

    @contextlib.contextmanager
    def sharing(self, token_ids: Tensor) -> Iterator[None]:
        """Inside, all packs begin with these tokens, which are computed once. Their backward pass comes at the end."""
        if len(token_ids) and has_tree_attention(self.model):
            self.prefix = SharedPrefix(token_ids, torch.is_grad_enabled() and not self.without_adapter)
        try:
            yield
            if self.prefix:
                self.prefix.backward()
        finally:
            self.prefix = None

    def forward(self, pack: Pack, width: int, entropy_gradient: bool = False) -> PolicyOutputs:
        """Scores the pack under the sampling distribution, that is, with the temperature and any truncation.

        Each tensor is [members, width], in the pack's order, with zeros after a sample's end.
        """

        def read(chunk: Tensor, rows: Tensor, choices: Tensor) -> list[Tensor]:
            logprobs, rows, choices = self.distributions_at(chunk, rows, choices)
            return [logprobs[rows, choices], _entropy(logprobs, entropy_gradient)[rows]]

        hidden = self.hidden_states(pack)
        if self._reads_in_tiles() and not entropy_gradient and pack.kept is None:
            logprobs, entropy = self._in_tiles(pack, width, hidden)
        else:
            logprobs, entropy = self._in_chunks(read, pack, width, hidden)
        return PolicyOutputs(logprobs, entropy, torch.zeros_like(logprobs))

    def compare(
        self,
        reference: "Policy",
        pack: Pack,
        width: int,
        entropy_gradient: bool = False,
        forward_gradient: bool = False,
    ) -> tuple[PolicyOutputs, Tensor, Tensor]:
        """Returns `forward` with the exact KL(π ‖ π_ref), the reference's log-probs, and the exact KL(π_ref ‖ π)."""

        def read(chunk: Tensor, reference_chunk: Tensor, rows: Tensor, choices: Tensor) -> list[Tensor]:
            theirs, _, _ = reference.distributions_at(reference_chunk, rows, choices)
            ours, rows, choices = self.distributions_at(chunk, rows, choices)
            forward = exact_kl(theirs, ours if forward_gradient else ours.detach())
            by_row = [_entropy(ours, entropy_gradient), exact_kl(ours, theirs), forward]
            return [ours[rows, choices], theirs[rows, choices], *(values[rows] for values in by_row)]

        with torch.no_grad():
            reference_states = reference.hidden_states(pack)
        states = self.hidden_states(pack), reference_states
        logprobs, reference_logprobs, entropy, reverse, forward = self._in_chunks(read, pack, width, *states)
        return PolicyOutputs(logprobs, entropy, reverse), reference_logprobs.detach(), forward

    @torch.no_grad()
    def divergence(self, other: "Policy | None", pack: Pack) -> tuple[Tensor, Tensor]:
        """The exact KL(π ‖ other) and the entropy, each summed over the pack's choices. None stands for π itself."""
        if other and pack.kept is None and self._reads_in_tiles() and other._reads_in_tiles():
            nodes, counts = pack.predictors.to(self.model.device).unique(return_counts=True)
            ours, theirs = (each.hidden_states(pack)[nodes].to(each.dtype) for each in (self, other))
            kl, entropy = (counts * values for values in tiled_kl(self._head(), ours, other._head(), theirs))
        else:
            width = max(pack.lengths)
            outputs = self.compare(other, pack, width)[0] if other else self.forward(pack, width)
            kl, entropy = outputs.exact_kl, outputs.entropy
        return kl.double().sum(), entropy.double().sum()

    def _reads_in_tiles(self) -> bool:
        head = self.model.get_output_embeddings()
        return type(head) in (torch.nn.Linear, Linear) and head.bias is None and not self.cap

    def _head(self) -> Head:
        weight = self.model.get_output_embeddings().weight
        return Head(weight, self.scale / self.temperature, self.chunk * len(weight), self.float32_head, self.banned)

    def _in_tiles(self, pack: Pack, width: int, hidden: Tensor) -> list[Tensor]:
        nodes, rows = pack.predictors.to(hidden.device).unique(return_inverse=True)
        choices, in_place = pack.choices.to(hidden.device), not isinstance(self.backbone, FSDPModule)
        found = tiled_logprobs(self._head(), hidden[nodes].to(self.dtype), rows, choices, in_place)
        return [_padded(values, pack, width) for values in found]

    def _in_chunks(self, read: Callable[..., list[Tensor]], pack: Pack, width: int, *states: Tensor) -> list[Tensor]:
        """Calls `read` with a chunk of each of `states`, the row of each choice in that chunk, and the choices."""
        device = self.model.device
        # Logits are made only where a token was chosen, and once for a prefix that several samples share.
        nodes, rows = pack.predictors.to(device).unique(return_inverse=True)
        choices = (pack.choices if pack.kept is None else pack.kept).to(device)
        indices, results = [], []
        for number, chunks in enumerate(zip(*(state[nodes].split(self.chunk) for state in states), strict=True)):
            (here,) = torch.where(rows // self.chunk == number)
            indices.append(here)
            # The backward pass makes the chunk's logits again, so that only one chunk's are ever held.
            results.append(checkpoint(read, *chunks, rows[here] % self.chunk, choices[here], use_reentrant=False))
        order = torch.cat(indices).argsort()
        return [_padded(torch.cat(parts)[order], pack, width) for parts in zip(*results, strict=True)]

    def hidden_states(self, pack: Pack) -> Tensor:
        """Returns [N, hidden]. Plain sequences use the model's own masks, which is right for any architecture."""
        device = self.model.device
        skipped = len(self.prefix.token_ids) if self.prefix and not pack.is_dummy else 0
        inputs: dict[str, Any] = {"input_ids": pack.token_ids[skipped:].view(pack.rows, -1).to(device)}
        if pack.needs_tree_mask or skipped:
            inputs |= tree_masks(pack, self.model, self.dtype, self.vision.spans(pack) if self.vision else None)
            inputs["position_ids"] = pack.positions[None, skipped:].to(device)
        if self.prefix and skipped:
            inputs["edit_qkv"] = self.prefix.prepend
        if pack.images:
            assert self.vision
            inputs["read_images"] = partial(self.vision.inputs, pack, skipped)
        with self._autocast(), adapter_off(self.model) if self.without_adapter else contextlib.nullcontext():
            if self.prefix:  # on an idle rank too, as all ranks make the same passes
                self.prefix.compute(self.backbone, device)
            hidden = self.backbone(**inputs).flatten(0, 1)
        return torch.nn.functional.pad(hidden, (0, 0, skipped, 0)) if skipped else hidden  # those rows predict nothing

    def logits(self, hidden: Tensor) -> Tensor:
        head = self.model.get_output_embeddings()
        if self.float32_head and self.dtype != torch.float32:
            # The inputs are still rounded, as the engines' are. Exact ones would widen the gap to the sampler.
            weights = {name: weight.to(self.dtype).float() for name, weight in head.named_parameters()}
            logits = torch.func.functional_call(head, weights, hidden.to(self.dtype).float())
        else:
            with self._autocast():
                logits = head(hidden).float()
        logits = logits if self.scale == 1 else logits * self.scale
        logits = self.cap * torch.tanh(logits / self.cap) if self.cap else logits
        if self.banned:
            return logits.index_fill(-1, torch.tensor(self.banned, device=logits.device), BANNED_LOGIT)
        return logits

    def distributions(self, hidden: Tensor) -> Tensor:
        logits = self.logits(hidden)
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)

    def distributions_at(self, hidden: Tensor, rows: Tensor, choices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns a table of log-probs, and each choice's row and column in it.

        `choices` is [M] tokens, or [M, K] as in `Pack.kept`. In the second case each choice has a row of its own,
        renormalised over the tokens that the sampler kept. Finding those again here could give others, by rounding.
        """
        if choices.ndim == 1:
            return self.distributions(hidden), rows, choices
        logits = self.logits(hidden)[rows[:, None], choices.clamp(min=0)] / self.temperature
        own_rows = torch.arange(len(rows), device=rows.device)
        return logits.masked_fill(choices < 0, BANNED_LOGIT).log_softmax(-1), own_rows, torch.zeros_like(own_rows)

    def _autocast(self) -> torch.autocast:
        """Autocast's cache is off, as it would hold a second copy of every weight throughout a pass."""
        return torch.autocast(
            self.model.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16, cache_enabled=False
        )


def _entropy(logprobs: Tensor, with_gradient: bool) -> Tensor:
    logprobs = logprobs if with_gradient else logprobs.detach()
    return -(logprobs.exp() * logprobs).sum(-1)


def _padded(values: Tensor, pack: Pack, width: int) -> Tensor:
    rows = pad_sequence(list(values.split(pack.lengths)), batch_first=True)
    return torch.nn.functional.pad(rows, (0, width - rows.shape[1]))
