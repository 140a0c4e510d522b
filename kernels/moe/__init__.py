"""Kernels for a mixture-of-experts layer whose experts may be quantised."""
