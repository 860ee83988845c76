"""Copies of a run's metrics in TensorBoard and Weights & Biases."""
