"""A language model as a function from a pack to the log-probs of its choices."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from grpo.learner.packing import Pack
from grpo.objective.kl import exact_kl
from grpo.objective.loss import Scores


def load_model(folder: str, device: str, trust_remote_code: bool = False) -> Any:
    """In float32, whatever the arithmetic: bfloat16 weights would swallow a small update."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
    # The default attention leaves out Gemma 2's cap on attention logits, which vLLM applies.
    options = {"attn_implementation": "eager"} if getattr(config, "attn_logit_softcapping", None) else {}
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=trust_remote_code, **options
    )
    if report["missing_keys"]:  # transformers would fill them with random numbers
        raise ValueError(f"{folder} has no weights for {sorted(report['missing_keys'])[:5]}")
    # transformers loads generation defaults that it then refuses to save. The driver copies the file instead.
    model.generation_config = GenerationConfig()
    # It stays in evaluation mode. With dropout, policy, old and reference would differ on equal weights.
    return model.to(device).eval()


class Policy:
    def __init__(self, model: Any, temperature: float, dtype: torch.dtype, chunk: int) -> None:
        self.model, self.temperature, self.dtype, self.chunk = model, temperature, dtype, chunk
        self.config = model.config.get_text_config()

    def score(self, pack: Pack, width: int, entropy_gradient: bool = False) -> Scores:
        """[members, width], at the sampling temperature, in the pack's order and with zeros after each end."""

        def read(chunk: Tensor, rows: Tensor, choices: Tensor) -> list[Tensor]:
            logprobs = self.distributions(chunk)
            return [logprobs[rows, choices], _entropy(logprobs, entropy_gradient)[rows]]

        logprobs, entropy = self._in_chunks(read, pack, width, self.hidden_states(pack))
        return Scores(logprobs, entropy, torch.zeros_like(logprobs))

    def compare(
        self, reference: "Policy", pack: Pack, width: int, entropy_gradient: bool = False
    ) -> tuple[Scores, Tensor, Tensor]:
        """`score` with the exact KL, then the reference's log-probs and the exact KL in the other direction."""

        def read(chunk: Tensor, reference_chunk: Tensor, rows: Tensor, choices: Tensor) -> list[Tensor]:
            ours, theirs = self.distributions(chunk), reference.distributions(reference_chunk)
            by_row = [_entropy(ours, entropy_gradient), exact_kl(ours, theirs), exact_kl(theirs, ours.detach())]
            return [ours[rows, choices], theirs[rows, choices], *(values[rows] for values in by_row)]

        states = self.hidden_states(pack), reference.hidden_states(pack)
        logprobs, reference_logprobs, entropy, reverse, forward = self._in_chunks(read, pack, width, *states)
        return Scores(logprobs, entropy, reverse), reference_logprobs.detach(), forward.detach()

    def _in_chunks(self, read: Callable[..., list[Tensor]], pack: Pack, width: int, *states: Tensor) -> list[Tensor]:
        """Calls `read` on a chunk of each of `states`, the row of each choice in it, and the choices."""
        device = self.model.device
        # Logits are made only where a token was chosen, and once for a prefix that several samples share.
        nodes, rows = pack.predictors.to(device).unique(return_inverse=True)
        choices = pack.choices.to(device)
        places, results = [], []
        for number, chunks in enumerate(zip(*(state[nodes].split(self.chunk) for state in states), strict=True)):
            (here,) = torch.where(rows // self.chunk == number)
            places.append(here)
            # The backward pass makes the chunk's logits again, so that only one chunk's are ever held.
            results.append(checkpoint(read, *chunks, rows[here] % self.chunk, choices[here], use_reentrant=False))
        order = torch.cat(places).argsort()
        return [_padded(torch.cat(parts)[order], pack, width) for parts in zip(*results, strict=True)]

    def hidden_states(self, pack: Pack) -> Tensor:
        """[N, hidden]. A lone sequence goes through the model's own masks: that is the plain path."""
        device = self.model.device
        inputs = {"input_ids": pack.token_ids[None].to(device), "use_cache": False}
        if len(pack.members) > 1:
            # Additive, which eager attention needs and which SDPA would otherwise rebuild in every layer.
            mask = torch.zeros(len(pack.token_ids), len(pack.token_ids), dtype=self.dtype, device=device)
            mask.masked_fill_(~pack.visibility(device), torch.finfo(self.dtype).min)
            inputs |= {"attention_mask": mask[None, None], "position_ids": pack.positions[None].to(device)}
        with self._autocast():
            return self.model.base_model(**inputs)[0][0]

    def logits(self, hidden: Tensor) -> Tensor:
        """The output head, with what some model families do after it. `check_head` proves it complete."""
        with self._autocast():
            logits = self.model.get_output_embeddings()(hidden).float()
        for name, power in (("logit_scale", 1), ("lm_head_multiplier", 1), ("logits_scaling", -1)):
            if factor := getattr(self.config, name, None):
                logits = logits * factor**power
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = cap * torch.tanh(logits / cap)
        return logits

    def distributions(self, hidden: Tensor) -> Tensor:
        logits = self.logits(hidden)
        return (logits if self.temperature == 1 else logits / self.temperature).log_softmax(-1)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.model.device.type, torch.bfloat16, enabled=self.dtype == torch.bfloat16)


def _entropy(logprobs: Tensor, with_gradient: bool) -> Tensor:
    logprobs = logprobs if with_gradient else logprobs.detach()
    return -(logprobs.exp() * logprobs).sum(-1)


def _padded(values: Tensor, pack: Pack, width: int) -> Tensor:
    rows = pad_sequence(list(values.split(pack.lengths)), batch_first=True)
    return torch.nn.functional.pad(rows, (0, width - rows.shape[1]))
