"""One attention layer of an engine, captured once and replayed on other requests.

An engine's `Layer` holds its real pool, batch and backend. It is made for one kind of `step`:
- "uniform": each row has `tokens_per_row` new tokens;
- "ragged": adaptive verification, where only the device knows how many of those a row has;
- "mixed": decoding rows and prompts, in a graph of `MIXED_TOKENS`;
- "eager": the same with no graph.

It has:
- `spec` and `causal`, which it was built from, `sinks` if it has any, and the graph's `num_tokens`;
- `pages`: K and V, or the latents, as `[page, offset, head, dim]`, stored by `scales`;
- `load(table, lengths, counts, slots)`: what the engine writes into its inputs, padding included;
- `before_capture()` and `before_replay()`: what it asks of the backend on the host;
- `forward(q, k, v)`: what the graph holds. A latent layer has no `v`, and its `q` comes folded;
- `backends`: those of ours that have served it.
"""

import torch
from transformers import LlamaConfig

from ptx_emulator import Graph
from slotwise.kvcache import LayerSpec
from tests.engines.traffic import DEVICE
from tests.kvcache.reference import dense_attention

ROWS, HEADS, KV_HEADS, HEAD_DIM, PAGE, MAX_LEN, PAGES = 4, 8, 2, 64, 16, 640, 96
MIXED_TOKENS = 96
PLAIN = LayerSpec(KV_HEADS, HEAD_DIM)
TOLERANCE = 0.01  # of a token's norm; bf16 rounds to 0.004


def write_config(folder):
    LlamaConfig(
        architectures=["LlamaForCausalLM"],
        vocab_size=256,
        hidden_size=HEADS * HEAD_DIM,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        dtype="bfloat16",
    ).save_pretrained(folder)
    return str(folder)


def sinks_for(spec):
    return torch.linspace(1, 5, HEADS, device=DEVICE) if spec.sinks else None


def worst_error(got, wanted):
    """As a share of a token's norm: a long row's output is small."""
    got, wanted = got.double().flatten(1), wanted.double().flatten(1)
    errors = (got - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-30)
    return errors.nan_to_num(torch.inf).max().item()


class EagerStep:
    def __init__(self, layer, traffic):
        self._layer, self._traffic = layer, traffic
        shapes = [(HEADS, layer.spec.head_dim), *(pool.shape[2:] for pool in layer.pages)]
        self._heads, self._widths = [x[0] for x in shapes], [x[0] * x[1] for x in shapes]
        shape = layer.num_tokens, sum(self._widths)
        self._qkv = torch.zeros(shape, dtype=torch.bfloat16, device=DEVICE)

    def run(self, lengths, counts):
        """All of the step's traffic, and its error. Lengths count the new tokens."""
        wanted = self._load(lengths, counts)

        def step():
            self._layer.before_replay()
            self._forward(len(wanted))

        return self._traffic.of(step), worst_error(self._out.cpu(), wanted)

    def _forward(self, tokens=None):
        self._out = self._layer.forward(*self._qkv[:tokens].split(self._widths, dim=1))

    def _load(self, lengths, counts, shared_pages=0):
        """Fills the pool up to each row's new tokens, in shuffled pages. Returns the answer."""
        layer, end = self._layer, 0
        pages = (torch.randperm(PAGES - 1) + 1).tolist()  # both engines keep page 0 for padding
        table = torch.zeros(len(lengths), MAX_LEN // PAGE, dtype=torch.int32)
        for pool in layer.pages:
            pool.copy_(torch.full(pool.shape, 100.0))
        table[:, :shared_pages] = torch.tensor([pages.pop() for _ in range(shared_pages)])
        prefix = torch.randn(shared_pages * PAGE, sum(self._widths))
        slots, wanted = [], []
        for row, (length, new) in enumerate(zip(lengths, counts, strict=True)):
            for own in range(shared_pages, -(-length // PAGE)):
                table[row, own] = pages.pop()
            page, offset = table[row, torch.arange(length) // PAGE], torch.arange(length) % PAGE
            slots.append((page * PAGE + offset)[-new:])
            qkv = torch.cat([prefix, torch.randn(length - len(prefix), prefix.shape[1])]).bfloat16()
            self._qkv[end : (end := end + new)] = qkv[-new:]
            parts = zip(qkv.split(self._widths, dim=1), self._heads, strict=True)
            q, *kv = (part.unflatten(1, (heads, -1)) for part, heads in parts)
            seen = []
            for pool, values, scale in zip(layer.pages, kv, layer.scales, strict=False):
                stored = (values / scale).to(pool.dtype)
                pool[page[:-new], offset[:-new]] = stored[:-new]
                seen.append(stored.double() * scale)
            wanted.append(self._answer(q[-new:], *seen))
        layer.load(table, torch.tensor(lengths), torch.tensor(counts), torch.cat(slots))
        return torch.cat(wanted)

    def _answer(self, q, k, v=None):
        spec, sinks = self._layer.spec, self._layer.sinks
        v = k[..., : spec.v_dim] if spec.latent else v
        options = {"window": spec.window, "chunk": spec.chunk, "causal": self._layer.causal}
        return dense_attention(q, k, v, sinks=None if sinks is None else sinks.cpu(), **options)


class ReplayedStep(EagerStep):
    """It is captured on rows that share its tokens equally, as the engines do."""

    def __init__(self, layer, tokens_per_row, traffic):
        super().__init__(layer, traffic)
        self._tokens_per_row, count = tokens_per_row, layer.num_tokens // ROWS
        self._load([count + 1] * ROWS, [count] * ROWS)
        layer.before_capture()
        self._forward()
        self._graph = Graph()
        with self._graph.recording():
            self.in_graph = traffic.of(self._forward)

    def run(self, lengths, counts=None, shared_pages=0):
        """The host's traffic, less the replay itself, and the error."""
        wanted = self._load(lengths, counts or [self._tokens_per_row] * len(lengths), shared_pages)
        traffic = self._traffic.of(self._layer.before_replay)
        self._graph.replay()
        return traffic, worst_error(self._out[: len(wanted)].cpu(), wanted)
