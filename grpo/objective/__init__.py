"""The objective, as pure functions of tensors. No Ray, models or I/O.

Shapes: G groups, K samples in a group, S samples (from any groups), T completion tokens. A boolean mask marks
the entries that count. Masked entries may hold any finite value.

There are three policies. The *sampler* drew the tokens, and its log-probs are those that the engine reported. The
*old policy* is the learner as it was when the batch arrived, and the clip is relative to it. The *reference* is
frozen, and the KL term is relative to it.
"""
