"""`grpo ablate`: a spec becomes ordinary runs, which end in a report."""
