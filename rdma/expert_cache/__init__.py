"""A cache of experts, which is filled ahead of the model."""
