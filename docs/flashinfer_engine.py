"""A small engine for Llama models, written against FlashInfer's API. One CUDA graph holds its step.

    python docs/flashinfer_engine.py "The capital of France is" "def fibonacci(n):"

Every step has the same shapes, and mixes decoding requests with chunks of prompts. With
FlashInfer's own import it runs too, but only eagerly, since that `plan` cannot be captured.
"""

import itertools
import sys
from dataclasses import dataclass, field

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

# The one change. It was: from flashinfer import BatchPrefillWithPagedKVCacheWrapper
from slotwise.kvcache.flashinfer import BatchPrefillWithPagedKVCacheWrapper

PAGE_SIZE = 16


@dataclass
class Request:
    tokens: list[int]
    final_length: int
    pages: list[int] = field(default_factory=list)
    cached: int = 0


def cuda_graph(step):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph.replay


class Engine:
    def __init__(self, model, max_requests=4, max_tokens=64, num_pages=64, capture=cuda_graph):
        self.model, self.max_requests, self.max_tokens = model, max_requests, max_tokens
        config, device = model.config, model.device
        self.heads = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        page = PAGE_SIZE, *self.heads[1:]
        shape = config.num_hidden_layers, 1 + num_pages, 2, *page
        self.pools = torch.zeros(shape, dtype=model.dtype, device=device)
        self.free_pages = list(range(1, 1 + num_pages))  # padding writes its K and V to page 0

        # One more request, which has no keys, takes the tokens that a step leaves unused.
        batch_size = max_requests + 1
        sizes = [batch_size + 1, batch_size + 1, num_pages, batch_size, *[max_tokens] * 3]
        self.inputs = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        *self.csr, self.token_ids, self.positions, self.slots = self.inputs.split(sizes)
        self.next_tokens = torch.zeros(batch_size, dtype=torch.int64, device=device)
        workspace = torch.zeros(128 << 20, dtype=torch.uint8, device=device)
        self.wrapper = BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD", True, *self.csr)

        self.upload([])
        self.forward()  # the first plan sets the wrapper up
        self.replay = capture(self.forward)

    @torch.no_grad()
    def forward(self):
        dtype, decoder = self.model.dtype, self.model.model
        self.wrapper.plan(*self.csr, *self.heads, PAGE_SIZE, causal=True, q_data_type=dtype)
        hidden = decoder.embed_tokens(self.token_ids)
        cos, sin = (each[0] for each in decoder.rotary_emb(hidden, self.positions[None]))
        pages, offsets = self.slots // PAGE_SIZE, self.slots % PAGE_SIZE
        for layer, pool in zip(decoder.layers, self.pools, strict=True):
            attention, normed = layer.self_attn, layer.input_layernorm(hidden)
            projections = attention.q_proj, attention.k_proj, attention.v_proj
            q, k, v = (each(normed).unflatten(1, (-1, self.heads[2])) for each in projections)
            q, k = apply_rotary_pos_emb(q, k, cos, sin)
            pool[pages, :, offsets] = torch.stack([k, v], dim=1)
            hidden = hidden + attention.o_proj(self.wrapper.run(q, pool).flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        last_tokens = self.csr[0][1:] - 1
        self.next_tokens.copy_(self.model.lm_head(decoder.norm(hidden[last_tokens])).argmax(1))

    def upload(self, batch):
        """`batch` pairs each request with the positions of its tokens in this step."""
        new = [(request, position) for request, positions in batch for position in positions]
        queries = [len(positions) for _, positions in batch]
        queries += [0] * (self.max_requests - len(batch)) + [self.max_tokens - len(new)]
        lengths = [positions.stop for _, positions in batch] + [0] * (len(queries) - len(batch))
        pages = [request.pages[: -(-positions.stop // PAGE_SIZE)] for request, positions in batch]
        arrays = (
            [0, *itertools.accumulate(queries)],
            [0, *itertools.accumulate(-(-length // PAGE_SIZE) for length in lengths)],
            list(itertools.chain(*pages)),
            [(length - 1) % PAGE_SIZE + 1 for length in lengths],
            [request.tokens[at] for request, at in new],
            [at for _, at in new],
            [request.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE for request, at in new],
        )
        buffers = *self.csr, self.token_ids, self.positions, self.slots
        padded = (
            each + [0] * (len(to) - len(each)) for each, to in zip(arrays, buffers, strict=True)
        )
        self.inputs.copy_(torch.tensor(list(itertools.chain(*padded))))

    def generate(self, prompts, max_new_tokens):
        requests = [Request(list(prompt), len(prompt) + max_new_tokens) for prompt in prompts]
        waiting, running = requests[::-1], []
        while waiting or running:
            self.admit(waiting, running)
            self.step(running)
            for request in [each for each in running if len(each.tokens) == each.final_length]:
                running.remove(request)
                self.free_pages += request.pages
        return [request.tokens[-max_new_tokens:] for request in requests]

    def admit(self, waiting, running):
        while waiting and len(running) < self.max_requests:
            needed = -(-waiting[-1].final_length // PAGE_SIZE)
            if needed > len(self.free_pages):
                if not running:
                    raise ValueError(f"a request needs {needed} pages, more than the pool has")
                return
            running.append(request := waiting.pop())
            request.pages = [self.free_pages.pop() for _ in range(needed)]

    def step(self, running):
        """Older requests go first, so those that decode never wait for a prompt."""
        batch, room = [], self.max_tokens
        for request in running:
            if count := min(len(request.tokens) - request.cached, room):
                batch.append((request, range(request.cached, request.cached + count)))
                room -= count
        self.upload(batch)
        self.replay()
        for (request, positions), token in zip(batch, self.next_tokens.tolist(), strict=False):
            request.cached = positions.stop
            if request.cached == len(request.tokens):
                request.tokens.append(token)


if __name__ == "__main__":
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = AutoTokenizer.from_pretrained(name)
    engine = Engine(AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).cuda())
    outputs = engine.generate(tokenizer(sys.argv[1:]).input_ids, max_new_tokens=32)
    print(*tokenizer.batch_decode(outputs), sep="\n\n")
