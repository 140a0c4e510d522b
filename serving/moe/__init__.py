"""Mixture-of-experts layers, and `load_model` and `load_adapter`, which read from servers."""
