"""SGLang's model runner in this process, and its attention layer as each kind of step runs it."""

import tests.engines.sglang.cpu  # noqa: F401

# isort: split
import copy
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.benchmark import model_batch
from sglang.srt.environ import envs
from sglang.srt.layers.attention import flashinfer_backend
from sglang.srt.layers.attention.attention_registry import ATTENTION_BACKENDS
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.runner_ids import RunnerIds
from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_batch_info import CaptureHiddenMode, ForwardBatch
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.model_executor.runner.decode_cuda_graph_runner import DecodeCudaGraphRunner
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_spec
from sglang.srt.server_args import PortArgs, ServerArgs
from sglang.srt.speculative.dflash_info import DFlashVerifyInput
from sglang.srt.speculative.eagle_info import EagleDraftExtendInput, EagleVerifyInput
from sglang.srt.speculative.ragged_verify import RaggedVerifyLayout
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

from tests.engines.replayed_step import (
    HEADS,
    MAX_LEN,
    MIXED_TOKENS,
    PAGE,
    PAGES,
    PLAIN,
    ROWS,
    sinks_for,
    write_config,
)
from tests.engines.traffic import DEVICE

OURS, FLASHINFER = "slotwise", "flashinfer"


def _start_runner():
    load_plugins()
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(model_batch, "get_tokenizer"):
        args = ServerArgs(
            model_path=write_config(folder),
            load_format="dummy",
            device="cpu",
            attention_backend="torch_native",
            page_size=PAGE,
            context_length=MAX_LEN,
            max_total_tokens=PAGES * PAGE,
            max_running_requests=2 * ROWS,
        )
        args.resolve_once()
        runner, *_ = model_batch._load_rank_model(args, PortArgs.init_new(args), 0, 0, False)
    return runner.torch_runner


RUNNER = _start_runner()  # a process can have only one
ATTENTION = RUNNER.model.model.layers[0].self_attn.attn


def _block(spec, sinks, causal):
    block = torch.nn.Module()
    block.attn = RadixAttention(
        HEADS,
        spec.head_dim,
        spec.head_dim**-0.5,
        spec.num_kv_heads,
        layer_id=0,
        v_head_dim=spec.v_dim,
        sliding_window_size=(spec.window or 0) - 1,
        use_irope=bool(spec.chunk),
        attn_type=AttentionType.DECODER if causal else AttentionType.ENCODER_ONLY,
    )
    if spec.sinks:
        block.sinks = torch.nn.Parameter(sinks, requires_grad=False)
    return block


def _pool(spec, dtype, page_size):
    start, end = (PAGES * PAGE - page_size, page_size, dtype), (1, str(DEVICE), False)
    if spec.latent:
        return MLATokenToKVPool(*start, spec.v_dim, spec.head_dim - spec.v_dim, *end)
    return MHATokenToKVPool(*start, spec.num_kv_heads, spec.head_dim, *end, spec.v_dim)


def _pool_for_windows(spec, dtype):
    """Its pages are the full pool's in reverse, but for page 0."""
    size = (PAGES - 1) * PAGE
    pool = SWAKVPool(size, size, PAGE, dtype, spec.num_kv_heads, spec.head_dim, [0], [1], DEVICE)
    pool.register_mapping(_mirrored(torch.arange(PAGES * PAGE, device=DEVICE)))
    return pool


def _mirrored(slots):
    return -(slots // PAGE) % PAGES * PAGE + slots % PAGE


class Layer:
    """`step` may also be "draft extend". `context` is the width of SGLang's table."""

    def __init__(
        self,
        backend,
        tokens_per_row,
        step="uniform",
        causal=True,
        kv_dtype=torch.bfloat16,
        scales=(1.0, 1.0),
        spec=PLAIN,
        pool_for_windows=False,
        context=MAX_LEN,
        page_size=PAGE,
    ):
        self.spec, self.causal, self.sinks, self.scales = spec, causal, sinks_for(spec), scales
        self._step, self._tokens_per_row = step, tokens_per_row
        self._full_slots = _mirrored if pool_for_windows else lambda slots: slots
        self.num_tokens = MIXED_TOKENS if step in ("mixed", "eager") else ROWS * tokens_per_row

        pool = (
            _pool_for_windows(spec, kv_dtype)
            if pool_for_windows
            else _pool(spec, kv_dtype, page_size)
        )
        self.runner = runner = _runner(pool, context)
        runner.model, runner.kv_cache_dtype = _block(spec, self.sinks, causal), kv_dtype
        runner.use_mla_backend, runner.attention_chunk_size = spec.latent, spec.chunk
        if not causal:
            runner.is_draft_worker, runner.spec_algorithm = True, SpeculativeAlgorithm.DFLASH
        pools = pool.get_kv_buffer(0)[: 1 if spec.latent else 2]
        self.pages = [pool.unflatten(0, (PAGES, PAGE)) for pool in pools]
        self._layer = runner.model.attn
        # K's scale comes as from a checkpoint, and V's as from --quantization-param-path.
        self._layer.k_scale = torch.tensor(scales[0], device=DEVICE)
        self._layer.k_scale_float, self._layer.v_scale = scales

        if backend == FLASHINFER:
            _enable_flashinfer()
        with get_spec().override(speculative_eagle_topk=1):
            self.backend = runner.attn_backend = ATTENTION_BACKENDS[backend](runner)
        self.backend.init_cuda_graph_state(ROWS, ROWS * tokens_per_row)
        self.batch = self._empty_batch(ROWS, self.num_tokens)

    @property
    def backends(self):
        return self.backend._attention_of[self._layer].backends

    def load(self, table, lengths, counts, slots):
        if self._step == "eager":
            self.batch = self._empty_batch(len(table), len(slots))
        batch, rows = self.batch, torch.randperm(2 * ROWS)[: len(table)] + 1
        tokens = (table[..., None] * PAGE + torch.arange(PAGE, dtype=torch.int32)).flatten(1)
        self.runner.req_to_token_pool.req_to_token[rows, :MAX_LEN] = self._full_slots(tokens)
        batch.req_pool_indices.zero_()[: len(rows)] = rows
        batch.out_cache_loc.zero_()[: len(slots)] = self._full_slots(slots)
        mode = batch.forward_mode
        padding = (
            0 if mode == ForwardMode.EXTEND else self.backend.get_cuda_graph_seq_len_fill_value()
        )
        # In verification, SGLang's lengths leave out the drafts.
        batch.seq_lens_cpu.fill_(padding)[: len(rows)] = lengths - counts * mode.is_target_verify()
        batch.seq_lens.copy_(batch.seq_lens_cpu)
        batch.seq_lens_sum = int(batch.seq_lens_cpu.sum())
        if mode == ForwardMode.EXTEND:
            self._load_prompts(lengths - counts, counts)
        elif self._step == "ragged":
            self._stage_layout(counts)
        elif isinstance(batch.spec_info, EagleVerifyInput):
            keys, drafts = batch.seq_lens_cpu.tolist(), self._tokens_per_row
            chains = [torch.ones(drafts, n + drafts).tril(n).flatten() for n in keys]
            batch.spec_info.custom_mask = torch.cat(chains).bool().to(DEVICE)
        self.runner.runner_ids.bind_runner_slots(batch)

    def _load_prompts(self, prefixes, counts):
        batch = self.batch
        batch.extend_seq_lens.zero_()[: len(counts)] = counts
        batch.extend_prefix_lens.zero_()[: len(counts)] = prefixes
        if self._step == "eager":
            batch.extend_seq_lens_cpu = counts.tolist()
            batch.extend_prefix_lens_cpu = prefixes.tolist()

    def _stage_layout(self, counts):
        """By the graph runner's own code, which hands the spare tokens to the last rows."""
        live = RaggedVerifyLayout.from_verify_lens_device(
            verify_lens=counts.to(DEVICE), graph_num_tokens=self.num_tokens
        )
        graphs = SimpleNamespace(
            _captured_ragged_layouts={self.num_tokens: self.batch.ragged_verify_layout},
            captured_req_width=self._tokens_per_row,
        )
        DecodeCudaGraphRunner._stage_ragged_verify_layout(graphs, live, self.num_tokens)

    def before_capture(self):
        self.backend.init_forward_metadata_out_graph(self.batch, in_capture=True)

    def before_replay(self):
        if self._step == "eager":
            return self.backend.init_forward_metadata(self.batch)
        batch = copy.copy(self.batch)
        if not self.backend.needs_cpu_seq_lens:
            batch.seq_lens_cpu = batch.seq_lens_sum = None
        self.backend.init_forward_metadata_out_graph(batch)

    def forward(self, q, k, v=None):
        if self._step != "eager":
            self.backend.init_forward_metadata_in_graph(self.batch)
        return self.attend(q, k, v)

    def attend(self, q, k, v=None):
        v = k[:, : self.spec.v_dim] if self.spec.latent else v
        extras = {"sinks": self.sinks} if self.spec.sinks else {}
        with forward_context(ForwardContext(self.backend)):
            return self._layer(q, k, v, self.batch, **extras)

    def _empty_batch(self, rows, tokens):
        """As SGLang's graph runners make it for a capture."""
        batch = ForwardBatch(
            forward_mode=ForwardMode.DECODE,
            batch_size=rows,
            input_ids=_zeros(tokens),
            positions=_zeros(tokens),
            out_cache_loc=_zeros(tokens),
            req_pool_indices=_zeros(rows),
            seq_lens=_zeros(rows),
            seq_lens_cpu=torch.zeros(rows, dtype=torch.int64),
            seq_lens_sum=0,
        )
        if self._step in ("mixed", "eager"):
            batch.forward_mode = ForwardMode.EXTEND
            dtype = torch.int32 if self._step == "eager" else torch.int64
            batch.extend_seq_lens, batch.extend_prefix_lens = _zeros((2, rows), dtype)
            batch.extend_seq_lens_cpu = [tokens] + [0] * (rows - 1)
        elif self._step == "draft extend":
            batch.forward_mode = ForwardMode.DRAFT_EXTEND_V2
            batch.spec_info = EagleDraftExtendInput(num_tokens_per_req=self._tokens_per_row)
        elif (width := self._tokens_per_row) > 1:
            batch.forward_mode = ForwardMode.TARGET_VERIFY
            is_eagle = self._step == "uniform" and self.causal
            batch.spec_info = (
                _eagle_drafts(width) if is_eagle else DFlashVerifyInput(None, None, width)
            )
        if self._step == "ragged":
            batch.ragged_verify_layout = RaggedVerifyLayout.from_verify_lens(
                verify_lens_cpu=[self._tokens_per_row] * rows, device=DEVICE, grid=[tokens]
            )
        return batch


def _runner(pool, context):
    runner = copy.copy(RUNNER)
    runner.device, runner.token_to_kv_pool, runner.page_size = str(DEVICE), pool, pool.page_size
    runner.req_to_token_pool = requests = copy.copy(RUNNER.req_to_token_pool)
    requests.req_to_token = _zeros((len(requests.req_to_token), context), torch.int32)
    runner.runner_ids = RunnerIds(
        req_to_token=requests.req_to_token,
        token_to_kv_pool_allocator=runner.token_to_kv_pool_allocator,
        token_to_kv_pool=pool,
        page_size=pool.page_size,
        device=runner.device,
    )
    return runner


def _zeros(shape, dtype=torch.int64):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


def _eagle_drafts(count):
    unread = ["draft_token", "custom_mask", "positions", "seq_lens_sum", "seq_lens_cpu"]
    unread += [f"retrieve_{x}" for x in ("index", "next_token", "next_sibling", "cum_len")]
    return EagleVerifyInput(
        spec_steps=count - 1,
        topk=1,
        draft_token_num=count,
        capture_hidden_mode=CaptureHiddenMode.NULL,
        **dict.fromkeys(unread),
    )


def _enable_flashinfer():
    """SGLang imports it only beside a GPU. The switch spares its verification a read-back."""
    import flashinfer

    wrappers = {name: value for name, value in vars(flashinfer).items() if "Wrapper" in name}
    vars(flashinfer_backend).update(wrappers, fast_decode_plan=flashinfer.fast_decode_plan)
    flashinfer_backend._safe_merge_state = flashinfer.merge_state
    envs.SGLANG_OPT_FLASHINFER_VERIFY_HOST_PLAN.set(True)
