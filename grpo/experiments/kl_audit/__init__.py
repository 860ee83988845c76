"""The KL audit: each KL term's gradient, measured on a run's own model and samples.

Start at `command`. `measure` draws batches and has the learner sketch the gradients that `terms` lists. `findings`
makes figures of them with the estimators in `statistics`, and `text` and `figure` show those.
"""
