"""`slotwise serve-experts` and `slotwise serve-weights`."""

import logging
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from slotwise.rdma import ExpertServer, WeightServer
from slotwise.rdma.pack.checkpoint import model_folder
from slotwise.rdma.server.base import Server, ServerOptions
from slotwise.rdma.status import list_names
from slotwise.rdma.transport.tls import server_context
from slotwise.serving.cli.signals import ServerSignals
from slotwise.serving.cli.stores import describe_shard

AnyServer = TypeVar("AnyServer", bound=Server)
log = logging.getLogger("slotwise.rdma")

Listen = Annotated[
    str, typer.Option(metavar="HOST:PORT", help="0.0.0.0 serves other hosts; port 0 is any.")
]
Rails = Annotated[
    list[str] | None,
    typer.Option(
        "--rail",
        metavar="DEVICE[:PORT][,gid=N][,mtu=N][,tc=N][,sl=N]",
        help="An RDMA device; repeat for more. By default, up to eight that are up.",
    ),
]
Allow = Annotated[
    list[str] | None, typer.Option(metavar="CIDR", help="Admit only this network; repeat for more.")
]
TlsCert = Annotated[Path | None, typer.Option(help="This server's certificate, for mutual TLS.")]
TlsKey = Annotated[Path | None, typer.Option(help="Its key, unless the certificate file has it.")]
TlsCa = Annotated[Path | None, typer.Option(help="The authority that signs clients' certificates.")]
MaxConnections = Annotated[int, typer.Option(min=1, help="Clients served at once.")]
TrafficClass = Annotated[
    int | None, typer.Option(help="The RDMA packets' traffic class: 4 x DSCP, plus the ECN bits.")
]
ServiceLevel = Annotated[int | None, typer.Option(help="Their service level, 0 to 15.")]
MetricsPort = Annotated[
    int | None, typer.Option(min=0, max=65535, help="Serve Prometheus metrics on this port.")
]
MetricsHost = Annotated[str, typer.Option(help="Their address; 0.0.0.0 serves other hosts.")]


def serve_experts(
    store: Annotated[Path, typer.Argument(help="An expert store, from `slotwise pack`.")],
    listen: Listen = "127.0.0.1:9909",
    rail: Rails = None,
    allow: Allow = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_ca: TlsCa = None,
    max_connections: MaxConnections = 256,
    verify: Annotated[bool, typer.Option(help="Check every record before serving.")] = True,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Serve only this of N shards, from 0.")
    ] = None,
    traffic_class: TrafficClass = None,
    service_level: ServiceLevel = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
) -> None:
    """Serve an expert store over RDMA and TCP."""
    options = ServerOptions(
        rails=rail or (),
        allow=allow or (),
        tls=server_context(tls_cert, tls_key, tls_ca),
        max_connections=max_connections,
        traffic_class=traffic_class,
        service_level=service_level,
    )

    def start() -> ExpertServer:
        return ExpertServer(store, listen, verify=verify, shard=shard, **options)

    def describe(server: ExpertServer) -> str:
        whole = len(server.experts) == server.manifest.num_experts
        return str(store) if whole else f"{describe_shard(server.shard, server.experts)} of {store}"

    def keep_store(_: ExpertServer) -> None:
        log.info("SIGHUP changes nothing: an expert server keeps its store until it is restarted")

    _run(start, describe, keep_store, metrics_host, metrics_port)


def serve_weights(
    models: Annotated[
        list[str],
        typer.Argument(help="Folders of models or LoRA adapters, their parents, or hub names."),
    ],
    listen: Listen = "127.0.0.1:9910",
    rail: Rails = None,
    allow: Allow = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    tls_ca: TlsCa = None,
    max_connections: MaxConnections = 256,
    traffic_class: TrafficClass = None,
    service_level: ServiceLevel = None,
    metrics_port: MetricsPort = None,
    metrics_host: MetricsHost = "127.0.0.1",
) -> None:
    """Serve safetensors folders over RDMA and TCP, each under its own name. SIGHUP rescans."""
    options = ServerOptions(
        rails=rail or (),
        allow=allow or (),
        tls=server_context(tls_cert, tls_key, tls_ca),
        max_connections=max_connections,
        traffic_class=traffic_class,
        service_level=service_level,
    )

    def start() -> WeightServer:
        return WeightServer(map(model_folder, models), listen, **options)

    def rescan(server: WeightServer) -> None:
        before = server.names
        try:
            server.rescan()
        except OSError as fault:
            log.warning("cannot rescan, so nothing has changed: %s", fault)
            return
        added, removed = sorted({*server.names} - {*before}), sorted({*before} - {*server.names})
        log.info("rescanned: added %s; removed %s", list_names(added), list_names(removed))

    _run(start, lambda server: list_names(server.names), rescan, metrics_host, metrics_port)


def _run(
    start: Callable[[], AnyServer],
    describe: Callable[[AnyServer], str],
    reload: Callable[[AnyServer], None],
    metrics_host: str,
    metrics_port: int | None,
) -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    log.setLevel(logging.INFO)
    with ServerSignals() as signals, ExitStack() as running:
        if metrics_port is not None:  # This comes first, so a mistake shows before the slow start.
            try:
                from slotwise.serving.cli.metrics import serve_metrics
            except ModuleNotFoundError:
                raise ValueError("--metrics-port needs `pip install prometheus-client`") from None
            collector, address = running.enter_context(serve_metrics(metrics_host, metrics_port))
        running.enter_context(server := start())
        transports = f"verbs ({', '.join(server.rails)}) and TCP"
        if not server.rails:
            transports = f"TCP only: {server.no_verbs_reason}"
        banner = f"serving {describe(server)} on {server.address} over {transports}"
        if metrics_port is not None:
            collector.status = server.status
            running.callback(setattr, collector, "status", None)
            banner += f"\nmetrics are at http://{address}/metrics"
        with suppress(KeyboardInterrupt):
            print(banner, flush=True)
            for _ in signals.hang_ups():
                reload(server)
