"""The errors of serving. Plug-ins load this inside other engines, so it imports nothing."""


class UnsupportedFeature(ValueError):
    """The model, or this call of it, needs something that paged attention does not do."""

    def __init__(self, feature: str, advice: str = "") -> None:
        super().__init__(f"slotwise does not support {feature}" + (advice and f": {advice}"))
