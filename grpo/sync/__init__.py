"""The rollout workers, the transports of weights to them, and the checks of a sync."""
