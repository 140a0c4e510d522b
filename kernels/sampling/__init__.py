"""Kernels for sampling and for speculative decoding."""
