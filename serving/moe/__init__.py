"""`load_model`: resident and streamed experts, weights from a server, and LoRA adapters."""
