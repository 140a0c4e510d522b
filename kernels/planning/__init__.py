"""Kernels that do the work of FlashInfer's `plan()` on the device."""
