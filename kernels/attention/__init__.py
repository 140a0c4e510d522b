"""The parts of attention that FlashInfer's kernels leave to us."""
