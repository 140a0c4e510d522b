"""FlashInfer's kernels: selecting one, planning it, and testing it before it serves."""
