"""The commands that start neither Ray nor a model."""
