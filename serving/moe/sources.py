"""Where a streamed model's config, tensors and experts come from."""

import os
import ssl
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import NoReturn, TypedDict, Unpack

import transformers
from huggingface_hub.errors import HFValidationError
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from transformers.utils import cached_file

from slotwise.rdma import ExpertClient, ExpertServer, WeightClient
from slotwise.rdma.pack import hub
from slotwise.rdma.pack.checkpoint import MODELOPT_CONFIG, Checkpoint
from slotwise.rdma.transport.address import EXPERT_PORT, Address, Addresses
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.moe.matching import require_own_weights
from slotwise.serving.moe.weights import Identity, Weights, local_weights, served_weights


class Connection(TypedDict, total=False):
    """The options of ExpertClient and WeightClient."""

    transport: str
    timeout: float
    rails: Sequence[str]
    tls: ssl.SSLContext | None


@contextmanager
def finding(name: str) -> Iterator[None]:
    """Names the argument in a failure to find the model."""
    if Path(name).is_dir():
        yield
        return
    if not name or name.startswith(("/", ".")) or Path(name).exists():
        raise OSError(f"name={name!r} is not a model's folder")
    try:
        yield
    except (OSError, HFValidationError) as fault:
        reason = str(fault).strip().partition("\n")[0]
        raise OSError(
            f"name={name!r} is no folder, and the hub did not give it: {reason}"
        ) from fault


def config_folder(name: str, revision: str | None) -> Path:
    """The model's folder, or its snapshot in the hub cache. Downloads the configs only."""
    config = cached_file(name, "config.json", revision=revision)
    if config is None:
        raise ValueError(f"{name} is not a model folder: it has no config.json")
    folder = Path(config).parent
    for optional in ("generation_config.json", "adapter_config.json", MODELOPT_CONFIG):
        with suppress(OSError):
            cached_file(name, optional, revision=folder.name)
    return folder


def load_config(name: str | Path) -> PreTrainedConfig:
    """If transformers does not know the `model_type`, the class in `architectures` decides."""
    stated, _ = PreTrainedConfig.get_config_dict(name)
    if (model_type := stated.get("model_type")) in CONFIG_MAPPING:
        return AutoConfig.from_pretrained(name, trust_remote_code=False)
    architectures = stated.get("architectures") or []
    for architecture in architectures:
        model_class = getattr(transformers, str(architecture), None)
        if config_class := getattr(model_class, "config_class", None):
            stated.pop("auto_map", None)
            # transformers renames a checkpoint's tensors by the model type.
            stated["model_type"] = config_class.model_type
            return config_class.from_dict(stated, name_or_path=str(name))
    raise ValueError(
        f"{name} has model_type {model_type!r} and architectures {architectures!r}, which "
        f"transformers {transformers.__version__} does not know. A newer one may; slotwise never "
        "runs a model's own code"
    )


def open_weights(
    address: Addresses | None, name: str, folder: Path, **connection: Unpack[Connection]
) -> AbstractContextManager[Weights]:
    """From the weight server at `address`, or else from this host's files."""
    if (folder / "adapter_config.json").exists():
        _refuse_adapter(name)
    if address is None:
        return nullcontext(_local_weights(name, folder))
    return _served_weights(address, name, folder, **connection)


def _local_weights(name: str, folder: Path) -> Weights:
    if not Path(name).is_dir():
        hub.download(name, revision=folder.name)
    return local_weights(Checkpoint(folder))


@contextmanager
def _served_weights(
    address: Addresses, name: str, folder: Path, **connection: Unpack[Connection]
) -> Iterator[Weights]:
    """Asks for a hub model by its hub name, and for a folder by the folder's name."""
    if Path(name).is_dir():
        wanted = Identity(os.path.basename(os.path.abspath(name)), None)
    else:
        wanted = Identity(name, folder.name)
    with WeightClient(address, wanted.name, **connection) as client:
        wanted.require(Identity(wanted.name, client.revision), f"the server at {client.address}")
        if client.adapter_config is not None:
            _refuse_adapter(name)
        weights = served_weights(client)
        require_own_weights(weights, folder)
        yield weights


def _refuse_adapter(name: str) -> NoReturn:
    """transformers would apply an adapter that lies beside the weights."""
    raise UnsupportedFeature(
        f"streaming {name}, whose folder holds an adapter",
        "move the adapter to a folder of its own, and use load_adapter",
    )


@contextmanager
def expert_client(
    experts: Addresses | os.PathLike[str], **connection: Unpack[Connection]
) -> Iterator[ExpertClient]:
    """Connects to HOST:PORT, or to a loopback server of our own over a store folder."""
    where = os.fspath(experts) if isinstance(experts, os.PathLike) else experts
    with ExitStack() as stack:
        if isinstance(where, str) and os.path.exists(os.path.expanduser(where)):
            server = stack.enter_context(ExpertServer(where, rails=None))
            connection |= {"transport": "tcp", "tls": None}
            client = stack.enter_context(ExpertClient(server.address, **connection))
        elif ":" in str(where):
            Address.parse_all(where, EXPERT_PORT, "experts")
            client = stack.enter_context(ExpertClient(where, **connection))
        else:
            raise ValueError(f"experts={where!r} is neither an expert store's folder nor HOST:PORT")
        yield client
