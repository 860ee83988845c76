"""How a rollout worker or the learner fails."""


class ActorError(RuntimeError):
    """It raised an error, or died."""


class StaleSampleError(RuntimeError):
    """A sample was drawn with other weights than the last that were sent."""
