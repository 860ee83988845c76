"""How a rollout worker or the learner fails."""


class ActorError(RuntimeError):
    """It raised an error, or cannot be reached any more."""


class ActorLostError(ActorError):
    """It died or hangs, so another might do the same work."""


class StaleSampleError(RuntimeError):
    """A sample was drawn with other weights than the last that were sent."""
