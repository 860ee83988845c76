"""A plain transformers engine, for machines without vLLM."""

from array import array
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from rollout_workers.buckets import Bucket
from rollout_workers.fingerprints import Changes, Fingerprints
from rollout_workers.models import auto_class, dequantised, fix_long_rope, synced_tensors
from rollout_workers.types import BANNED_LOGIT, Advanced, EngineSpec, Phase, Request, Sample, Sampling
from rollout_workers.vision import Processor


def sampling_logprobs(logits: Tensor, sampling: Sampling) -> Tensor:
    """[samples, vocabulary] logits to the log-probs of the distribution that is sampled from."""
    from transformers import TopKLogitsWarper, TopPLogitsWarper

    logits = logits.float() / (sampling.temperature or 1.0)
    if sampling.top_k:
        logits = TopKLogitsWarper(sampling.top_k)(None, logits)
    if sampling.top_p < 1:
        logits = TopPLogitsWarper(sampling.top_p)(None, logits)
    return logits.log_softmax(-1)


def _in_float32(head: torch.nn.Linear, hidden: Tensor) -> Tensor:
    bias = None if head.bias is None else head.bias.float()
    return torch.nn.functional.linear(hidden.float(), head.weight.float(), bias)


class TransformersEngine:
    """Decodes one group at a time. `model.generate` would mix in the checkpoint's sampling defaults."""

    def __init__(self, spec: EngineSpec) -> None:
        from transformers import AutoConfig, AutoTokenizer

        options = {"dtype": spec.dtype, "trust_remote_code": spec.trust_remote_code}
        config = AutoConfig.from_pretrained(spec.model, trust_remote_code=spec.trust_remote_code)
        self.model = (
            auto_class(config).from_pretrained(spec.model, **options, **dequantised(config)).to(spec.device).eval()
        )
        fix_long_rope(self.model, spec.max_length)
        if spec.float32_head:
            head = self.model.get_output_embeddings()
            head.forward = partial(_in_float32, head)
        self.concurrency, self.device = spec.concurrency, spec.device
        if spec.needs_tokenizer:
            self.tokenizer = AutoTokenizer.from_pretrained(spec.model, trust_remote_code=spec.trust_remote_code)
        self.processor, self.trained_vision = spec.vision and Processor(spec.vision), spec.trained_vision
        self.banned = torch.tensor(spec.vision.banned if spec.vision else (), dtype=torch.long, device=spec.device)
        self.version = self.tokens_drawn = self._unfinished = 0

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        groups: list[list[Sample]] = []
        for request in requests:
            self._unfinished = (len(requests) - len(groups)) * sampling.samples
            seeds = range(request.seed, request.seed + sampling.samples)
            batches = [seeds[i : i + self.concurrency] for i in range(0, len(seeds), self.concurrency)]
            prompt_ids, images = tuple(map(int, request.prompt_ids)), self._image_inputs(request)
            groups.append([s for batch in batches for s in self._draw(prompt_ids, images, batch, sampling)])
        self._unfinished = 0
        return groups

    def advance(
        self, requests: Mapping[int, tuple[Request, Sampling]], seconds: float | None, is_first: bool
    ) -> Advanced:
        """Draws each group whole, from its whole context, so it leaves none for a later call."""
        return Advanced({number: self.generate([request], how)[0] for number, (request, how) in requests.items()}, 0)

    def unfinished(self) -> int:
        return self._unfinished

    def _image_inputs(self, request: Request) -> dict[str, Tensor]:
        if not (self.processor and request.images):
            return {}
        pixels, family = list(map(self.processor.pixels, request.images)), self.processor.family
        axis = int(pixels[0]["pixel_values"].ndim == 5)  # SmolVLM's have one for the prompts of a batch
        inputs = {name: torch.cat([each[name] for each in pixels], axis) for name in pixels[0]}
        if family.has_grid or family.sees_ahead:
            kinds = (torch.tensor(request.prompt_ids)[None] == self.processor.spec.placeholder).long()
            inputs["mm_token_type_ids" if family.has_grid else "token_type_ids"] = kinds
        return {name: tensor.to(self.model.device) for name, tensor in inputs.items()}

    def _has_stopped(self, prompt_ids: tuple[int, ...], ids: list[int], sampling: Sampling) -> bool:
        if ids[-1] in sampling.stop_token_ids or not sampling.stop:
            return ids[-1] in sampling.stop_token_ids
        # A stop string has no more tokens than bytes. The token before those only keeps a leading space in the text.
        longest = max(len(text.encode()) for text in sampling.stop)
        before, *recent = [prompt_ids[-1], *ids[-longest - 1 :]][-longest - 1 :]
        opening, text = (
            self.tokenizer.decode(part, clean_up_tokenization_spaces=False) for part in ([before], [before, *recent])
        )
        return any(stop in text.removeprefix(opening) for stop in sampling.stop)

    @torch.no_grad()
    def _draw(
        self, prompt_ids: tuple[int, ...], images: dict[str, Tensor], seeds: range, sampling: Sampling
    ) -> list[Sample]:
        device = self.model.device
        generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]
        tokens: list[list[int]] = [[] for _ in seeds]
        logprobs: list[list[float]] = [[] for _ in seeds]
        kept: list[list[Sequence[int]]] = [[] for _ in seeds]
        stopped = set()
        if self.processor and self.processor.family.has_grid:
            self.model.base_model.rope_deltas = None  # or a prompt without an image would get the last one's
        output = self.model(torch.tensor([prompt_ids], device=device), use_cache=True, logits_to_keep=1, **images)
        # Each unfinished sample, and the row of `output` that continues it. At first all share the prompt's.
        rows = dict.fromkeys(range(len(seeds)), 0)
        while True:
            distributions = sampling_logprobs(output.logits[:, -1].index_fill(1, self.banned, BANNED_LOGIT), sampling)
            for i, row in rows.items():
                if sampling.temperature == 0:
                    token = int(distributions[row].argmax())
                else:
                    token = int(torch.multinomial(distributions[row].exp(), 1, generator=generators[i]))
                tokens[i].append(token)
                logprobs[i].append(float(distributions[row, token]))
                if sampling.returns_kept:
                    possible = distributions[row].isfinite().nonzero().flatten().tolist()
                    kept[i].append(array("i", [token, *(other for other in possible if other != token)]))
                if self._has_stopped(prompt_ids, tokens[i], sampling):
                    stopped.add(i)
            self.tokens_drawn += len(rows)
            going = [i for i in rows if i not in stopped and len(tokens[i]) < sampling.max_new_tokens]
            if not going:
                break
            cache_name = "past_key_values" if "past_key_values" in output else "cache_params"
            cache = output[cache_name]
            cache.reorder_cache(torch.tensor([rows[i] for i in going], device=device))
            last = torch.tensor([tokens[i][-1:] for i in going], device=device)
            output = self.model(last, use_cache=True, **{cache_name: cache})
            rows = {i: row for row, i in enumerate(going)}
        return [
            Sample(tuple(ids), tuple(logprobs[i]), "stop" if i in stopped else "length", self.version, tuple(kept[i]))
            for i, ids in enumerate(tokens)
        ]

    def begin_weights(self) -> None:
        self.awaited = synced_tensors(self.model, self.trained_vision)

    def receive_weights(self, bucket: Bucket) -> None:
        for name, tensor in bucket.open().items():
            self.awaited.pop(name).detach().copy_(tensor)
        if self.device == "cuda":
            torch.cuda.synchronize()  # before the sender frees the bucket

    def finish_weights(self, version: int) -> None:
        if self.awaited:
            raise RuntimeError(f"the weight sync left out {min(self.awaited)}")
        self.version = version

    def take_fingerprints(self) -> None:
        self.fingerprints = Fingerprints(self._weights())

    def changes(self) -> Changes:
        return self.fingerprints.compare(self._weights())

    def _weights(self) -> list[tuple[str, Tensor]]:
        tensors = synced_tensors(self.model, self.trained_vision)
        return [(name, tensor) for name, tensor in tensors.items() if tensor.is_floating_point()]

    def set_phase(self, phase: Phase) -> None:
        self.model.to("cpu" if phase == Phase.LEARN else self.device)
        torch.cuda.empty_cache()
