"""`slotwise status`."""

import json
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer
from rich.filesize import decimal

from slotwise.rdma.errors import PeerError
from slotwise.rdma.status import Status, ask_status, printable
from slotwise.rdma.transport.address import EXPERT_PORT, Address
from slotwise.rdma.transport.channel import Deadline
from slotwise.rdma.transport.tls import client_context

Reply = Status | PeerError

# `slotwise generate` has these options too.
ClientCert = Annotated[Path | None, typer.Option(help="This client's certificate, for mutual TLS.")]
ClientKey = Annotated[
    Path | None, typer.Option(help="Its key, unless the certificate file has it.")
]
ServerCa = Annotated[
    Path | None, typer.Option(help="The authority that signs servers' certificates.")
]


def status(
    addresses: Annotated[
        list[str], typer.Argument(metavar="ADDRESS...", help="Expert or weight servers' HOST:PORT.")
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON list.")] = False,
    timeout: Annotated[float, typer.Option(help="Seconds to wait, for all at once.")] = 5,
    tls_cert: ClientCert = None,
    tls_key: ClientKey = None,
    tls_ca: ServerCa = None,
) -> None:
    """Show what servers hold and have served. Exits with 1 unless all of them are healthy."""
    if not 0 < timeout < math.inf:
        raise ValueError(f"--timeout is a positive number of seconds, not {timeout}")
    servers = Address.parse_all(addresses, EXPERT_PORT)
    tls, deadline = client_context(tls_cert, tls_key, tls_ca), Deadline(timeout)

    def ask(address: Address) -> Reply:
        try:
            return ask_status(address, deadline, tls)
        except PeerError as fault:
            return fault

    with ThreadPoolExecutor(len(servers)) as pool:
        try:
            replies = dict(zip(servers, pool.map(ask, servers), strict=True))
        finally:
            deadline.expire()  # Otherwise Ctrl-C would wait for every server.
    if as_json:
        print(json.dumps([_as_json(*each) for each in replies.items()], indent=2))
    else:
        print("\n\n".join("\n".join(map(printable, _lines(*each))) for each in replies.items()))
    if not all(map(_is_healthy, replies.values())):
        raise typer.Exit(1)


def _is_healthy(reply: Reply) -> bool:
    """A full server is at work, and restarting it would only drop its clients."""
    return isinstance(reply, Status) and not reply.damage


def _as_json(address: Address, reply: Reply) -> dict[str, Any]:
    details = msgspec.to_builtins(reply) if isinstance(reply, Status) else {"error": str(reply)}
    return {"address": str(address), "healthy": _is_healthy(reply), **details}


def _lines(address: Address, reply: Reply) -> Iterator[str]:
    if isinstance(reply, PeerError):
        yield f"{address}: no status: {reply}"
        return
    state = "damaged" if reply.damage else "healthy, but full" if reply.full else "healthy"
    kind = "expert" if reply.kind == "experts" else "weight"
    yield f"{address}: {kind} server, {state}"
    for label, text in (*_holdings(reply), *_activity(reply)):
        yield f"  {label:<11}{text}"


def _holdings(status: Status) -> Iterator[tuple[str, str]]:
    for model in status.models:
        revision = f" at {model.revision[:12]}" if model.revision else ""
        yield "holds", f"{model.name}{revision}, {decimal(model.bytes)}"
    if not status.models:
        yield "holds", "nothing"
    if status.experts:
        yield "shard", f"{status.shard}, experts {status.experts[0]} to {status.experts[1] - 1}"
    yield from (("skipped", reason) for reason in status.skipped)
    yield from (("damage", event) for event in status.damage)


def _activity(status: Status) -> Iterator[tuple[str, str]]:
    if status.rails:
        rails = (name if is_up else f"{name} is down" for name, is_up in status.rails.items())
        yield "transport", f"verbs ({', '.join(rails)}) and TCP"
    elif status.rails is not None:
        yield "transport", ": ".join(filter(None, ["TCP only", status.no_verbs_reason]))
    if status.clients is None or status.errors is None:
        yield "counters", "none: it is Metrale's server, or an older one"
        return
    yield "clients", f"{_tally(status.clients)}, of at most {status.max_connections}"
    unseen = "; a server does not see RDMA READs" if status.rails else ""
    yield "served", f"{decimal(status.tcp_bytes_served or 0)} over TCP{unseen}"
    yield "errors", _tally(status.errors)
    if status.last_error:
        yield "last error", status.last_error
    yield "uptime", str(timedelta(seconds=int(status.uptime_seconds or 0)))


def _tally(counts: dict[str, int]) -> str:
    parts = ", ".join(f"{kind}: {count}" for kind, count in counts.items() if count)
    return f"{sum(counts.values())} ({parts})" if parts else "0"
