"""Mixture-of-experts layers, and `load_model` and `load_adapter`, which read from servers.

An expert's path: rdma/store/manifest.py, rdma/client/expert_client.py,
rdma/expert_cache/cache.py, cached_experts.py here, and kernels/moe/fused_moe.py.
"""
