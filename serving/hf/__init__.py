"""Inspects a transformers model, routes its attention to the paged cache, and has `attach`."""
