"""The KL lab: where each KL term converges, computed exactly on a language that is small enough to enumerate."""
