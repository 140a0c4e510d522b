"""The plug-ins' settings: the loader's come from a flag, and attention's from the environment."""

import math
import os
from typing import Any, Self

import msgspec

from slotwise.rdma.transport.tls import client_context


class Options(msgspec.Struct, forbid_unknown_fields=True):
    """What `--model-loader-extra-config` holds, under `--load-format slotwise`."""

    address: str | list[str] | None = None  # These are the weight servers.
    name: str | None = None
    transport: str = "auto"
    timeout: float = 10.0
    rails: tuple[str, ...] = ()
    window: int = 1 << 30
    unused: tuple[str, ...] = ()
    padded: tuple[str, ...] = ()
    experts: str | list[str] | None = None  # These are the expert servers.
    expert_cache: int | str | None = None
    # An engine does not survive a failed step, and could not start again without its experts.
    outage_timeout: float = math.inf
    tls_cert: str | None = None
    tls_key: str | None = None
    tls_ca: str | None = None

    def __post_init__(self) -> None:
        if self.address is None and self.experts is None:
            raise ValueError("missing required field `address`, `experts` or both")
        if self.expert_cache is not None and self.experts is None:
            raise ValueError("`expert_cache` needs `experts`")

    def connection(self) -> dict[str, Any]:
        """The arguments that `ExpertClient` and `WeightClient` share."""
        return {
            "transport": self.transport,
            "timeout": self.timeout,
            "rails": self.rails,
            "tls": client_context(self.tls_cert, self.tls_key, self.tls_ca),
        }

    @classmethod
    def parse(cls, extra_config: Any) -> Self:
        try:
            return msgspec.convert(extra_config, cls)
        except msgspec.ValidationError as fault:
            raise ValueError(
                f"--model-loader-extra-config: {fault}. For --load-format slotwise it is like "
                '{"address": "HOST:9910"} or {"experts": "HOST:9909"}'
            ) from None


def use_cascade_attention() -> bool:
    value = os.environ.get("SLOTWISE_CASCADE") or "0"
    try:
        return msgspec.convert(value, bool, strict=False)
    except (msgspec.ValidationError, UnicodeError):
        raise ValueError(f"SLOTWISE_CASCADE must be 1, 0, true or false, not {value!r}") from None
