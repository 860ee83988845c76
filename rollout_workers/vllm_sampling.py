"""From a request to vLLM's sampling parameters, and from vLLM's output to a sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rollout_workers.types import BANNED_LOGIT, KeptSets, Request, Sample, Sampling

TIES = 16  # top-k also keeps the tokens that tie with the kth, which is common in bfloat16


def sampling_parameters(request: Request, sampling: Sampling, vocabulary: int, banned: Sequence[int] = ()) -> Any:
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    return SamplingParams(
        n=sampling.samples,
        seed=request.seed,
        max_tokens=sampling.max_new_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        logit_bias=dict.fromkeys(banned, BANNED_LOGIT) or None,
        ignore_eos=True,  # only the listed tokens stop a sample, as in every engine
        stop_token_ids=list(sampling.stop_token_ids),
        stop=list(sampling.stop),
        # Among the likeliest tokens' log-probs, those that were cut are minus infinity.
        logprobs=min(sampling.top_k + TIES, vocabulary) if sampling.returns_kept else 0,
        output_kind=RequestOutputKind.FINAL_ONLY,
        flat_logprobs=True,  # a few lists for each sample, and not a dictionary for each token
        detokenize=bool(sampling.stop),
        skip_special_tokens=False,  # a stop string may hold one
        spaces_between_special_tokens=False,
    )


def read_group(result: Any, sampling: Sampling, version: int) -> list[Sample]:
    return [_sample(output, sampling, version) for output in sorted(result.outputs, key=lambda output: output.index)]


def _sample(output: Any, sampling: Sampling, version: int) -> Sample:
    if output.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM gave up on a sample, with the reason {output.finish_reason!r}")
    # Each position has a row of the same length: the sampled token, and then the likeliest ones, which may repeat it.
    flat, length = output.logprobs, len(output.token_ids)
    if len(flat.start_indices) != length:
        raise RuntimeError(f"vLLM gave log-probs for {len(flat.start_indices)} of a sample's {length} tokens")
    logprobs = np.fromiter(flat.logprobs, np.float32).reshape(length, -1)
    kept = KeptSets.of(())
    if sampling.returns_kept:
        ids = np.fromiter(flat.token_ids, np.int32).reshape(length, -1)
        is_kept = (logprobs > -np.inf) & (ids != ids[:, :1])
        is_kept[:, 0] = True
        kept = KeptSets(ids[is_kept], is_kept.sum(1, dtype=np.int32))
    return Sample(np.fromiter(output.token_ids, np.int32), logprobs[:, 0].copy(), output.finish_reason, version, kept)
