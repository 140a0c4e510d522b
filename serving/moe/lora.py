"""`load_adapter`: swaps a LoRA adapter from a weight server into a live model."""

import copy
import itertools
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

import torch
from transformers import PreTrainedModel

from slotwise.rdma import WeightClient
from slotwise.rdma.pack.checkpoint import EXPERT_TENSOR
from slotwise.rdma.transport.address import Addresses
from slotwise.serving.errors import UnsupportedFeature
from slotwise.serving.hf.attention import inference
from slotwise.serving.moe.sources import Connection

if TYPE_CHECKING:
    from peft import LoraConfig

_NAME_PREFIX = "slotwise_"
# The other initialisations (PiSSA, OLoRA, LoftQ and so on) rewrite base weights as they load.
_HARMLESS_INITS = (True, False, "gaussian", "eva", "orthogonal")
_REFUSED_OPTIONS = (
    "megatron_config",  # PEFT would import a module that the server names.
    "layer_replication",  # This rebuilds the model's list of layers.
)


def load_adapter(
    model: PreTrainedModel, address: Addresses, name: str, **connection: Unpack[Connection]
) -> str:
    """Loads the LoRA adapter `name` from a weight server, and makes it the only active one.

    Call it between forward passes. It replaces the adapter of the previous call, and returns the
    name by which PEFT knows the new one. After an error, the model is as it was. `connection` is as
    for `load_model`.
    """
    if not isinstance(model, PreTrainedModel):
        raise ValueError(f"load_adapter takes a transformers model, not a {type(model).__name__}")
    with WeightClient(address, name, **connection) as client:
        config = _lora_config(client)
        if hasattr(model, "streamed_experts") and any(map(EXPERT_TENSOR.search, client.tensors)):
            raise UnsupportedFeature(
                f"adapting streamed experts, so the adapter {name!r} does not fit this model",
                "merge it and pack the result, or load the model with its experts",
            )
        tensors = client.load()

    earlier = list(getattr(model, "peft_config", ()))
    new = next(key for n in itertools.count() if (key := f"{_NAME_PREFIX}{n}") not in earlier)
    restore = _snapshot(model)
    try:
        # PEFT makes its layers on torch's default device, and then moves each to its base's.
        with inference(), torch.device("cpu"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Already found a `peft_config`|Adapter .* was active")
            _remove(model, [key for key in earlier if key.startswith(_NAME_PREFIX)])
            _keep_parameters_in_order(model)
            _inject(model, new, config, tensors, name)
        return new
    except BaseException:
        # The next call is the model's own `forward`, so recovery cannot wait for one of ours.
        restore()
        raise


def _snapshot(model: torch.nn.Module) -> Callable[[], None]:
    """Returns a function that restores the model's structure. No tensor is copied."""
    saved: list[tuple[Any, Any]] = [
        (container, copy.copy(container))
        for module in model.modules()
        for container in (vars(module), *vars(module).values())
        if isinstance(container, dict | set | list)
    ]
    trainable = [(weight, weight.requires_grad) for weight in model.parameters()]

    def restore() -> None:
        # This works in place, since a hook's handle refers to the very dict that holds the hook.
        for container, contents in saved:
            container.clear()
            (container.extend if isinstance(container, list) else container.update)(contents)
        for weight, requires_grad in trainable:
            weight.requires_grad = requires_grad

    return restore


def _lora_config(client: WeightClient) -> "LoraConfig":
    try:
        from peft import LoraConfig
    except ImportError:
        raise ImportError("load_adapter needs PEFT: pip install peft") from None
    settings = client.adapter_config
    if settings is None:
        raise ValueError(f"{client.name!r} at {client.address} comes with no adapter_config.json")
    if settings.get("peft_type") != "LORA":
        raise UnsupportedFeature(f"{settings.get('peft_type')} adapters from the weight tier")
    for option in _REFUSED_OPTIONS:
        if settings.get(option):
            raise UnsupportedFeature(f"adapters with {option}")
    if (init := settings.get("init_lora_weights", True)) not in _HARMLESS_INITS:
        raise UnsupportedFeature(f"{init} adapters", "have PEFT convert it to a plain LoRA")
    return LoraConfig.from_peft_type(**settings)


def _remove(model: Any, keys: list[str]) -> None:
    """PEFT leaves its wrappers behind, and the next adapter's names depend on how they nest."""
    if not keys:
        return
    if any(getattr(module, "merged_adapters", None) for module in model.modules()):
        raise UnsupportedFeature("swapping an adapter that is merged into the weights")
    model.delete_adapter(keys)
    _unwrap(model, others=list(getattr(model, "peft_config", ())))


def _unwrap(parent: Any, others: list[str]) -> None:
    """Takes off each wrapper that holds none of the `others`, which are the caller's adapters."""
    for name, child in list(parent.named_children()):
        while hasattr(type(child), "adapter_layer_names") and not _holds(child, others):
            child = child.original_module if hasattr(child, "original_module") else child.base_layer
            setattr(parent, name, child)
        _unwrap(child, others)


def _holds(wrapper: torch.nn.Module, keys: list[str]) -> bool:
    return any(key in path.split(".") for path, _ in wrapper.named_parameters() for key in keys)


def _keep_parameters_in_order(model: torch.nn.Module) -> None:
    """PEFT tells a module's adapted parameters apart by their order, which its forward changes."""
    for module in model.modules():
        if len(weights := module._parameters) > 1:
            for name in vars(module).setdefault("_slotwise_order", list(weights)):
                if name in weights:
                    weights[name] = weights.pop(name)


def _inject(
    model: Any, key: str, config: "LoraConfig", tensors: dict[str, torch.Tensor], name: str
) -> None:
    """Follows `PeftModel.from_pretrained`, because transformers' loader misnames some tensors."""
    from peft import PeftModel, set_peft_model_state_dict

    wrapper = PeftModel(model, config, key)  # It adapts `model` in place, and is then dropped.
    model._hf_peft_config_loaded = True
    model.set_adapter(key)
    model.enable_adapters()
    own = _without_base_weights(model, key, tensors)
    misfit = f"the adapter {name!r} does not fit this model"
    try:
        report: Any = set_peft_model_state_dict(wrapper, own, key)
    except KeyError as lacking:
        raise ValueError(f"{misfit}: its modules_to_save or tokens lack {lacking}") from None
    except RuntimeError as fault:
        raise ValueError(
            f"{misfit}: {''.join(str(fault).splitlines()[1:2]).strip() or fault}"
        ) from None
    if wrong := {*_unloaded(wrapper, key, report.missing_keys), *report.unexpected_keys}:
        raise ValueError(f"{misfit}, at {_base_name(min(wrong))}")
    model.eval().requires_grad_(False)


def _without_base_weights(
    model: PreTrainedModel, key: str, tensors: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """PEFT may save base tensors too. A changed one would outlive the adapter, and is refused."""
    base = {
        _base_name(path): w for path, w in model.state_dict().items() if key not in path.split(".")
    }
    own = {}
    for path, tensor in tensors.items():
        weight = base.get(_base_name(path))
        if weight is None:
            own[path] = tensor
        elif not torch.equal(tensor.to(weight), weight):
            raise UnsupportedFeature(f"swapping an adapter that replaces {_base_name(path)}")
    return own


def _base_name(path: str) -> str:
    return path.removeprefix("base_model.model.").replace(".base_layer.", ".")


def _unloaded(model: torch.nn.Module, key: str, missing: list[str]) -> list[str]:
    """The adapter's weights that are still random. A tied one is loaded under one of its names."""
    weights = model.state_dict(keep_vars=True)
    loaded = {id(weights[path]) for path in weights.keys() - missing}
    return [path for path in missing if key in path.split(".") and id(weights[path]) not in loaded]
