"""A rail, as people type it."""

import re
from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple, Self

from slotwise.rdma import protocol

Priority = tuple[int, int]  # traffic class, service level

MTUS = (256, 512, 1024, 2048, 4096)  # verbs numbers them from 1
_FORM = "DEVICE[:PORT][,gid=INDEX][,mtu=BYTES][,tc=CLASS][,sl=LEVEL]"
_RAIL = re.compile(
    r"(?P<name>[\w.-]+)(?::(?P<port>\d{1,3}))?(?P<options>(?:,(?:gid|mtu|tc|sl)=\d{1,4})*)"
)


class RailSpec(NamedTuple):
    """What is left out is chosen."""

    name: str
    port: int | None = None
    gid: int | None = None
    mtu: int | None = None
    tc: int | None = None
    sl: int | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        match = _RAIL.fullmatch(re.sub(r"\s*,\s*", ",", text.strip()))
        if not match:
            raise ValueError(f"{text!r} is not a rail: write {_FORM}")
        options = {key: int(value) for key, value in re.findall(r"(\w+)=(\d+)", match["options"])}
        if options.get("mtu", MTUS[0]) not in MTUS:
            raise ValueError(f"{text!r}: an MTU is one of {', '.join(map(str, MTUS))}")
        check_priority(options.get("tc"), options.get("sl"))
        return cls(match["name"], int(match["port"]) if match["port"] else None, **options)

    def or_else(self, traffic_class: int | None, service_level: int | None) -> Self:
        return self._replace(
            tc=traffic_class if self.tc is None else self.tc,
            sl=service_level if self.sl is None else self.sl,
        )

    def priority(self, traffic_class: int = 0, service_level: int = 0) -> Priority:
        """What the user set at this end, or else the other end's, which is given."""
        settled = self.or_else(traffic_class, service_level)
        return int(settled.tc or 0), int(settled.sl or 0)


def parse_rails(rails: Sequence[str]) -> list[RailSpec]:
    specs = [RailSpec.parse(rail) for rail in ([rails] if isinstance(rails, str) else rails)]
    if len(specs) > protocol.MAX_RAILS:
        raise ValueError(f"{len(specs)} rails are over the limit of {protocol.MAX_RAILS}")
    return specs


def check_priority(traffic_class: int | None, service_level: int | None) -> None:
    for name, value, most in (
        ("traffic class", traffic_class, protocol.MAX_TRAFFIC_CLASS),
        ("service level", service_level, protocol.MAX_SERVICE_LEVEL),
    ):
        if value is not None and not (isinstance(value, Integral) and 0 <= int(value) <= most):
            raise ValueError(f"a {name} is a whole number from 0 to {most}, not {value!r}")
