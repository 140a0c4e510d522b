"""Every name in SGLang that we patch or rely on, though it is no part of the plug-in interface.

Each is checked when its feature is chosen, as the server starts. One that does not fit refuses that
feature alone. We do not use SGLang's `HookRegistry`, which logs a misfit and serves on.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from slotwise.serving import UnsupportedFeature
from slotwise.serving.plugins.private import PrivateName
from slotwise.serving.plugins.sglang import NAME


def _name(feature: str, path: str, *parameters: str) -> PrivateName:
    return PrivateName(feature, f"sglang.srt.{path}", parameters or None)


# Weights

_loading = partial(_name, f"--load-format {NAME}")
VERIFY_FORMAT = _loading("configs.load_config:LoadConfig._verify_load_format", "self")
UPDATE_WEIGHTS = _loading("model_loader.loader:DefaultModelLoader._get_weights_iterator")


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
    for name in _LOAD_FORMATS, _MAPS_FILES, _HOST_ROWS, _SLOT_BYTES, _POOLED_EMPTY:
        name.checked()
    for name in _PLACE, _BUILD, _READER:
        name.checked()


@contextmanager
def paging_experts(method: Callable[..., Any], host_rows: Callable[..., int]) -> Iterator[None]:
    """A model built inside has our method, as if its checkpoint were mapped."""
    with ExitStack() as stack:
        stack.enter_context(_METHOD.replaced(method))
        stack.enter_context(_LOAD_FORMATS.replaced((NAME,)))
        stack.enter_context(_MAPS_FILES.replaced(lambda: True))
        stack.enter_context(_HOST_ROWS.replaced(host_rows))
        yield


def make_expert_slots(method: Any, layer: Any) -> None:
    """The end of SGLang's own `process_weights_after_loading`."""
    if method.auto_size:
        size = _SLOT_BYTES.checked()(method, method.num_resident)
        slab, method._slot_pool = _POOLED_EMPTY.checked()(size, layer.w2_weight.device)
        method._place(layer, method.num_resident, slab, 0)
    else:
        method._build(layer)


# Lists of the backends that a model admits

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
    except UnsupportedFeature as misfit:
        try:
            return adjust(args)  # most models have no list
        except (AssertionError, ValueError) as error:
            if NAME in str(error):
                raise misfit from error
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
CREATE_DRAFT_BACKEND = _drafting(
    "speculative.draft_utils:DraftBackendFactory._create_backend",
    *("self", "backend_name", "backend_map", "error_template", "stamps_children"),
)
# SGLang captures the draft model's extend pass only for subclasses of its own backends.
PASS_AS_FLASHINFER = _drafting("layers.attention.flashinfer_backend:FlashInferAttnBackend.register")
PREPARE_NGRAMS = _name(
    "n-gram drafts", "speculative.ngram_worker:NGRAMWorker._prepare_draft_tokens", "self", "batch"
)
# Our graphs read the layout that they were captured with, which this rewrites before a replay.
STAGE_RAGGED_LAYOUT = _name(
    "adaptive verification",
    "model_executor.runner.decode_cuda_graph_runner:"
    "DecodeCudaGraphRunner._stage_ragged_verify_layout",
    *("self", "ragged_layout", "graph_size_key"),
)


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


def fold_latent_queries() -> None:
    """Has latent layers attend to the compressed pool always, in prompts too."""
    method = _LATENT_METHOD.checked()
    _LATENT_HANDLERS.checked().register(NAME, lambda *_: method)


def window_mapping(pool: Any) -> Any:
    """The tensor that gives each slot of the full pool its slot in the pool for windows."""
    mapping = getattr(pool, "full_to_swa_index_mapping", None)
    translate = getattr(type(pool), "translate_loc_from_full_to_swa", None)
    if translate is not _TRANSLATE_WINDOW.checked() or mapping is None:
        raise UnsupportedFeature("this pool for windows", "pass --disable-hybrid-swa-memory")
    return mapping
