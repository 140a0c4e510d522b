"""Checkpoints and their quantisation formats, and how a store is made from one."""
