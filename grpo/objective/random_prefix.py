"""Learning from a random prefix of each sample, with an unbiased gradient (Sang et al. 2026, arXiv 2603.06619).

Of T tokens the first L are kept, with L uniform from min(C, T) to T. A kept token's loss is divided by the chance that
it was kept, which is the Horvitz-Thompson estimator.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def draw_lengths(lengths: Sequence[int], min_tokens: int, seed: Sequence[int]) -> list[int]:
    return np.random.default_rng(seed).integers(np.minimum(lengths, min_tokens), lengths, endpoint=True).tolist()


def token_weights(lengths: Tensor, min_tokens: int, width: int) -> Tensor:
    """[S] whole lengths to [S, width]: 1 / P(L ≥ t), for the tokens t = 1, 2, …"""
    cuts = (lengths[:, None] - min_tokens + 1).clamp(min=1)
    cuts_that_keep = lengths[:, None] - torch.arange(width, device=lengths.device)
    return cuts / cuts_that_keep.clamp(min=1).minimum(cuts)
