"""Kernels that take and give back pages, list them as CSR arrays, and write K and V into them."""
