"""Parsing `HOST:PORT` addresses."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self
from urllib.parse import urlsplit

EXPERT_PORT = 9909
WEIGHT_PORT = 9910
MAX_SERVERS = 256

Addresses = str | Sequence[str]


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: object, default_port: int, argument: str = "address") -> Self:
        invalid = ValueError(
            f"{argument}={text!r} is not an address: write HOST:PORT with a port up to 65535, "
            f"such as 127.0.0.1:{default_port} or [::1]:{default_port}"
        )
        if not isinstance(text, str):
            raise invalid
        text = text.strip()
        try:
            parts = urlsplit(f"//{text}")
            host, port = parts.hostname or "", parts.port
            host.encode("idna")
        except ValueError:
            raise invalid from None
        # The resolver would take a lone port number for an IPv4 address.
        if not host or host.isdigit() or parts.netloc != text or {"@", " ", ","} & set(text):
            raise invalid
        return cls(host, default_port if port is None else port)

    @classmethod
    def parse_all(
        cls, given: Addresses, default_port: int, argument: str = "address"
    ) -> list[Self]:
        """A list of addresses, or text with commas between them. Duplicates are dropped."""
        texts: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
        if all(isinstance(text, str) for text in texts):
            texts = [part for text in texts for part in text.split(",") if part.strip()]
        if len(texts) > MAX_SERVERS:
            raise ValueError(
                f"{argument} lists {len(texts)} servers, over the limit of {MAX_SERVERS}"
            )
        # If the list is empty, `parse` raises the error about what was given.
        parsed = (cls.parse(text, default_port, argument) for text in texts or [given])
        return list(dict.fromkeys(parsed))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"
