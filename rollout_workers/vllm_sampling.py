"""From a request to vLLM's sampling parameters, and from vLLM's output to a sample."""

import math
from array import array
from typing import Any

from rollout_workers.types import Request, Sample, Sampling

TIES = 16  # top-k also keeps the tokens that tie with the kth, which is common in bfloat16


def sampling_parameters(request: Request, sampling: Sampling, vocabulary: int) -> Any:
    from vllm import SamplingParams

    return SamplingParams(
        n=sampling.samples,
        seed=request.seed,
        max_tokens=sampling.max_new_tokens,
        temperature=sampling.temperature,
        top_p=sampling.top_p,
        top_k=sampling.top_k,
        ignore_eos=True,  # only the listed tokens stop a sample, as in every engine
        stop_token_ids=list(sampling.stop_token_ids),
        stop=list(sampling.stop),
        # Among the likeliest tokens' log-probs, those that were cut are minus infinity.
        logprobs=min(sampling.top_k + TIES, vocabulary) if sampling.returns_kept else 0,
        detokenize=bool(sampling.stop),
        skip_special_tokens=False,  # a stop string may hold one
        spaces_between_special_tokens=False,
    )


def read_group(result: Any, sampling: Sampling, version: int) -> list[Sample]:
    return [_sample(output, sampling, version) for output in sorted(result.outputs, key=lambda output: output.index)]


def _sample(output: Any, sampling: Sampling, version: int) -> Sample:
    if output.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM gave up on a sample, with the reason {output.finish_reason!r}")
    steps = list(zip(output.token_ids, output.logprobs, strict=True))
    logprobs = tuple(entries[token].logprob for token, entries in steps)
    kept = tuple(
        array("i", [token, *(t for t, entry in entries.items() if t != token and entry.logprob > -math.inf)])
        for token, entries in (steps if sampling.returns_kept else [])
    )
    return Sample(tuple(output.token_ids), logprobs, output.finish_reason, version, kept)
