"""Drawing and scoring groups of samples, and keeping the rollout workers supplied with the learner's weights."""
