"""Every name in SGLang that we patch or rely on, though it is no part of the plug-in interface.

Each is checked when its feature is chosen, as the server starts. One that has changed refuses that
feature alone. We do not use SGLang's `HookRegistry`, which logs a failed patch and carries on.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.compat import PrivateName

NAME = "slotwise"


def _name(feature: str, path: str, *parameters: str) -> PrivateName:
    return PrivateName(feature, f"sglang.srt.{path}", parameters or None)


# Weights

_loading = partial(_name, f"--load-format {NAME}")
_VERIFY_FORMAT = _loading("configs.load_config:LoadConfig._verify_load_format", "self")
_UPDATE_WEIGHTS = _loading("model_loader.loader:DefaultModelLoader._get_weights_iterator")


def add_load_format(get_loader: Callable[[], type]) -> None:
    """SGLang's formats are a closed enum, but a loader's class may stand in for one."""

    def verify_format(verify: Callable[[Any], None], load_config: Any) -> None:
        if load_config.load_format == NAME:
            _UPDATE_WEIGHTS.checked()  # Our loader overrides it.
            load_config.load_format = get_loader()
        verify(load_config)

    _VERIFY_FORMAT.wrap(verify_format)


# Remote experts


def _paged(path: str, *parameters: str) -> PrivateName:
    return _name("remote experts", f"layers.moe.paged_experts.{path}", *parameters)


_METHOD = _paged("method:PagedExpertsMoEMethod")
_LOAD_FORMATS = _paged("method:_LOAD_FORMATS")
_MAPS_FILES = _paged("method:_loads_mapped_files")
_HOST_ROWS = _paged("method:_host_rows", "rows_like", "num_experts", "num_resident", "layer_id")
_SLOT_BYTES = _paged("method:_slot_table_bytes", "method", "num_resident")
_POOLED_EMPTY = _paged("method:pooled_empty")
_PLACE = _paged(
    "method:PagedExpertsMoEMethod._place", "self", "layer", "num_resident", "slab", "offset"
)
_BUILD = _paged("method:PagedExpertsMoEMethod._build", "self", "layer")
_READER = _paged("disk_tier:TieredExpertStore.reader")


def require_paged_experts() -> None:
    patched = _LOAD_FORMATS, _MAPS_FILES, _HOST_ROWS
    for name in *patched, _SLOT_BYTES, _POOLED_EMPTY, _PLACE, _BUILD, _READER:
        name.checked()


@contextmanager
def paging_experts(method: Callable[..., Any], host_rows: Callable[..., int]) -> Iterator[None]:
    """A model built inside has our method, as if its checkpoint were mapped."""
    with (
        _METHOD.replaced(method),
        _LOAD_FORMATS.replaced((NAME,)),
        _MAPS_FILES.replaced(lambda: True),
        _HOST_ROWS.replaced(host_rows),
    ):
        yield


def make_expert_slots(method: Any, layer: Any) -> None:
    """Repeats the end of SGLang's own `process_weights_after_loading`."""
    if method.auto_size:
        size = _SLOT_BYTES.checked()(method, method.num_resident)
        slab, method._slot_pool = _POOLED_EMPTY.checked()(size, layer.w2_weight.device)
        method._place(layer, method.num_resident, slab, 0)
    else:
        method._build(layer)


# Models' allowlists of attention backends

_listed = partial(_name, "a model that admits only listed attention backends")
_RESOLVED_VIEW = _listed("arg_groups.model_hook:resolved_view", "server_args")
_OVERLAY = _listed("arg_groups.model_override_base:ResolvedView", "server_args", "overlay")
_WRAP_BACKEND = _name(
    "hybrid GDN models on Blackwell",
    "model_executor.model_runner_components.attention_backend_setup:attn_backend_wrapper",
    *("runner", "full_attn_backend"),
)


def adjust_past_allowlists(adjust: Callable[[Any], None], args: Any, flags: list[str]) -> None:
    """Models with sinks, chunks or mixed layers have such lists, and "fa3" is on them all.

    Only those checks see that name in `flags`. We make our own later.
    """
    try:
        view, overlay = _RESOLVED_VIEW.checked(), _OVERLAY.checked()
    except UnsupportedFeature as mismatch:
        try:
            return adjust(args)  # Most models have no list.
        except (AssertionError, ValueError) as error:
            if NAME in str(error):
                raise mismatch from error
            raise
    with _RESOLVED_VIEW.replaced(lambda given: overlay(view(given), dict.fromkeys(flags, "fa3"))):
        return adjust(args)


def admit_to_hybrid_gdn(runner: Any) -> None:
    """On Blackwell their lists admit FlashInfer's backend, whose kernels are the ones we run."""
    from sglang.srt.configs.hybrid_arch import hybrid_gdn_config
    from sglang.srt.utils import is_blackwell

    if is_blackwell() and hybrid_gdn_config(runner.model_config) is not None:
        _WRAP_BACKEND.wrap(_as_flashinfer)


def _as_flashinfer(wrap: Callable[[Any, Any], Any], runner: Any, backend: Any) -> Any:
    phases = "prefill_attention_backend_str", "decode_attention_backend_str"
    ours = [phase for phase in phases if getattr(runner, phase) == NAME]
    vars(runner).update(dict.fromkeys(ours, "flashinfer"))
    try:
        return wrap(runner, backend)
    finally:
        vars(runner).update(dict.fromkeys(ours, NAME))


# Speculative decoding

_drafting = partial(_name, "EAGLE and standalone draft models")
_CREATE_DRAFT_BACKEND = _drafting(
    "speculative.draft_utils:DraftBackendFactory._create_backend",
    *("self", "backend_name", "backend_map", "error_template", "stamps_children"),
)
# SGLang captures the draft model's extend pass only for subclasses of its own backends.
_PASS_AS_FLASHINFER = _drafting(
    "layers.attention.flashinfer_backend:FlashInferAttnBackend.register"
)
_PREPARE_NGRAMS = _name(
    "n-gram drafts", "speculative.ngram_worker:NGRAMWorker._prepare_draft_tokens", "self", "batch"
)
# Our graphs read the layout that they were captured with, which this rewrites before a replay.
STAGE_RAGGED_LAYOUT = _name(
    "adaptive verification",
    "model_executor.runner.decode_cuda_graph_runner:"
    "DecodeCudaGraphRunner._stage_ragged_verify_layout",
    *("self", "ragged_layout", "graph_size_key"),
)


def patch_speculative_decoding(runner: Any, multi_step: type, extend: type) -> None:
    """Takes a draft model's two backends. DFlash and DSpark run on an ordinary backend."""
    algorithm = runner.spec_algorithm
    if algorithm.is_ngram():
        _PREPARE_NGRAMS.wrap(_as_chains)
    elif algorithm.is_some() and not algorithm.is_dflash_family():
        _PASS_AS_FLASHINFER.checked()(extend)
        _CREATE_DRAFT_BACKEND.wrap(partial(_offer, multi_step, extend))


def _offer(
    multi_step: type,
    extend: type,
    create: Callable[..., Any],
    factory: Any,
    name: str,
    choices: dict[str, Any],
    error: str,
    stamps_children: bool = False,
) -> Any:
    """Adds us to the closed list of a draft model's backends, as it is consulted."""
    runner, num_steps = factory.draft_model_runner, factory.speculative_num_steps

    def ours() -> tuple[str, Any]:
        return NAME, multi_step(runner, num_steps) if stamps_children else extend(runner)

    return create(factory, name, choices | {NAME: ours}, error, stamps_children)


def _as_chains(prepare: Callable[..., Any], worker: Any, batch: Any) -> tuple[Any, Any]:
    """Even at breadth 1, n-gram drafts branch where two matches disagree, and at their padding.

    So each tree's longest path goes first, and the mask says that the whole row is one chain.
    """
    tokens, mask = prepare(worker, batch)
    width = worker.draft_token_num
    ancestors = mask.reshape(-1, width, width).astype(bool)  # [row, node, node or its ancestor]
    on_path = ancestors[np.arange(len(ancestors)), ancestors.sum(2).argmax(1)]
    order = np.argsort(~on_path, axis=1, kind="stable")
    chains = np.take_along_axis(tokens.reshape(-1, width), order, axis=1)
    return chains.ravel(), np.tile(np.tri(width, dtype=mask.dtype).ravel(), len(chains))


# Attention

_PREFILL_INPUTS = _name(
    "prefill in one CUDA graph",
    "model_executor.runner.prefill_cuda_graph_runner:_PREFILL_STATIC_FIELDS",
)
_LATENT_HANDLERS = _name(
    "latent attention", "models.deepseek_common.attention_backend_handler:AttentionBackendRegistry"
)
_LATENT_METHOD = _name(
    "latent attention", "models.deepseek_common.attention_backend_handler:AttnForwardMethod.MLA"
)
_TRANSLATE_WINDOW = _name(
    "a pool for windows", "mem_cache.swa_memory_pool:SWAKVPool.translate_loc_from_full_to_swa"
)


def require_static_prefill_inputs() -> None:
    """Our graphs read these from the batch that they were captured with."""
    moving = {"seq_lens", "extend_seq_lens", "req_pool_indices"} - {*_PREFILL_INPUTS.checked()}
    if moving:
        raise UnsupportedFeature(_PREFILL_INPUTS.feature, f"SGLang's graph lacks {sorted(moving)}")


def absorb_mla_queries() -> None:
    """Makes MLA layers always attend to the latent KV cache, in prefill too.

    On a long prompt, that is more arithmetic than expanded heads would be.
    """
    method = _LATENT_METHOD.checked()
    _LATENT_HANDLERS.checked().register(NAME, lambda *_: method)


def window_mapping(pool: Any) -> Any:
    """The tensor that gives each slot of the full pool its slot in the pool for windows."""
    mapping = getattr(pool, "full_to_swa_index_mapping", None)
    translate = getattr(type(pool), "translate_loc_from_full_to_swa", None)
    if translate is not _TRANSLATE_WINDOW.checked() or mapping is None:
        raise UnsupportedFeature("this pool for windows", "pass --disable-hybrid-swa-memory")
    return mapping
