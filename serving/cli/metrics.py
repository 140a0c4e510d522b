"""A server's status as Prometheus metrics. It is imported only for `--metrics-port`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prometheus_client import CollectorRegistry, ProcessCollector, start_http_server
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import Metric

from slotwise.rdma.status import Status
from slotwise.rdma.transport.address import Address


class StatusCollector:
    """Reads the status at each scrape, so serving costs no more with metrics than without."""

    def __init__(self) -> None:
        self.status: Callable[[], Status] | None = None  # It is None unless the server is up.

    def collect(self) -> Iterator[Metric]:
        status = self.status
        yield Gauge("slotwise_server_ready", "Whether it has started.", int(bool(status)))
        if status:
            yield from _metrics(status())


@contextmanager
def serve_metrics(host: str, port: int) -> Iterator[tuple[StatusCollector, Address]]:
    registry, collector = CollectorRegistry(), StatusCollector()
    ProcessCollector(registry=registry)
    registry.register(collector)
    try:
        server, _ = start_http_server(port, host, registry)
    except OSError as fault:
        reason = fault.strerror or fault
        raise OSError(f"cannot serve metrics on {Address(host, port)}: {reason}") from None
    # A probe that resets its connection would print a traceback.
    server.handle_error = lambda *_: None  # type: ignore[method-assign]
    with server:
        try:
            yield collector, Address(*server.socket.getsockname()[:2])
        finally:
            server.shutdown()


def _metrics(status: Status) -> Iterator[Metric]:
    held = Gauge(
        "slotwise_server_model_bytes",
        "Bytes that it holds of each model or store.",
        labels=["model", "revision", "shard"],
    )
    for model in status.models:
        held.add_metric([model.name, model.revision or "", status.shard or ""], model.bytes)
    yield held
    for kind, name, label, values, meaning in (
        (Gauge, "clients", "transport", status.clients, "Clients that are connected."),
        (Gauge, "rail_up", "device", status.rails, "Whether the RDMA device is up."),
        (Counter, "errors", "kind", status.errors, "Refusals and dropped connections."),
    ):
        family = kind(f"slotwise_server_{name}", meaning, labels=[label])
        for key, value in (values or {}).items():
            family.add_metric([key], value)
        yield family
    for kind, name, count, meaning in (
        (Gauge, "max_connections", status.max_connections, "The most clients that it admits."),
        (Gauge, "skipped_folders", len(status.skipped), "Folders that cannot be served."),
        (Gauge, "damaged_files", len(status.damage), "Files of the store that were cut short."),
        (Counter, "tcp_bytes", status.tcp_bytes_served, "Bytes served, without RDMA READs."),
    ):
        yield kind(f"slotwise_server_{name}", meaning, count)
