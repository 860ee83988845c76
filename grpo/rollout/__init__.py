"""The scheduler, groups and batches, scoring, and evaluation."""
