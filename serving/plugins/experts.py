"""Connect an engine to expert servers, and find its MoE layers in their store."""

from typing import NamedTuple

import torch

from slotwise.rdma import ExpertClient
from slotwise.rdma.store.manifest import ExpertManifest
from slotwise.serving.plugins.options import Options


class Form(NamedTuple):
    """What a store and a layer must agree on."""

    experts: int
    hidden: int
    intermediate: int
    gated: bool
    biased: bool


def connect(options: Options) -> ExpertClient:
    assert options.experts is not None
    return ExpertClient(
        options.experts,
        options.transport,
        options.timeout,
        rails=options.rails,
        tls=options.tls(),
        outage_timeout=options.outage_timeout,
    )


def fields_of(store: ExpertManifest) -> dict[str, torch.Tensor]:
    """The shapes and dtypes of one expert's matrices, scales and biases."""
    return store.weights(torch.empty(store.layout.stride, dtype=torch.uint8, device="cpu"))


def store_layer(client: ExpertClient, model_layer: int, form: Form) -> int:
    """The store's index of a model's layer, whose experts have `form`."""
    store, fields = client.manifest, fields_of(client.manifest)
    mismatch = f"the expert store at {client.address} does not fit this model"
    if model_layer not in store.moe_layer_to_model_layer:
        raise ValueError(f"{mismatch}: it has nothing for layer {model_layer}")
    held = Form(store.num_experts, store.hidden, store.inter, "gate" in fields, "up_bias" in fields)
    for name, theirs, ours in zip(Form._fields, held, form, strict=True):
        if theirs != ours:
            raise ValueError(f"{mismatch}: it has {name}={theirs}, and layer {model_layer} {ours}")
    return store.moe_layer_to_model_layer.index(model_layer)
