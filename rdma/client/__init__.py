"""The clients, which read experts and weights into the caller's memory."""
