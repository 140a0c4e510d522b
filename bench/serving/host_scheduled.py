"""The least that an engine scheduled by the host must do to decode a Llama greedily in a graph."""

import torch
from transformers import AttentionInterface

from bench.compare import timed
from bench.peers import PAGE_SIZE, recorded
from slotwise.kernels.paging.append import append
from slotwise.serving.hf.inspection import cache_argument

IMPLEMENTATION = "host-scheduled"


class HostScheduledDecoder:
    """For prompts of one length. It appends with our kernel, as the engine does."""

    @torch.no_grad()
    def __init__(self, scheduler, model, steps):
        config, device = model.config, model.device
        self._scheduler, self._model, self._steps = scheduler, model, steps
        pages = self._scheduler.num_pages, PAGE_SIZE, config.num_key_value_heads, config.head_dim
        pools = torch.zeros(config.num_hidden_layers, 2, *pages, dtype=model.dtype, device=device)
        self._pools = [tuple(layer) for layer in pools]
        self._tokens = torch.zeros(len(scheduler.page_table), dtype=torch.int64, device=device)

        AttentionInterface.register(IMPLEMENTATION, self._attend)
        stock, config._attn_implementation = config._attn_implementation, IMPLEMENTATION
        try:
            self._replay = recorded(self._step, device)
        finally:
            config._attn_implementation = stock

    @torch.no_grad()
    def timed_decode(self, prompts):
        """The seconds that the steps after the prefill take, and each row's tokens."""
        self._prefill(torch.tensor(prompts, device=self._model.device))
        torch.cuda.synchronize()
        return timed(self._decode)

    def _prefill(self, prompts):
        out = self._model(prompts, use_cache=True, logits_to_keep=1)
        positions = torch.arange(prompts.shape[1], device=prompts.device)
        pages = self._scheduler.page_table[:, positions // PAGE_SIZE]
        layers = getattr(out, cache_argument(self._model)).layers
        for layer, (k_pages, v_pages) in zip(layers, self._pools, strict=True):
            k_pages[pages, positions % PAGE_SIZE] = layer.keys.transpose(1, 2)
            v_pages[pages, positions % PAGE_SIZE] = layer.values.transpose(1, 2)
        self._start(prompts, out.logits[:, -1].argmax(-1))

    def _start(self, prompts, first_tokens):
        self._tokens.copy_(first_tokens)
        self._scheduler.restart()

    def _decode(self):
        sampled = self._tokens.repeat(1 + self._steps, 1)
        for tokens in sampled[1:]:
            self._scheduler.step()
            self._replay()
            tokens.copy_(self._tokens)
        return sampled.T.tolist()

    def _step(self):
        torch.argmax(self._logits(self._tokens), -1, out=self._tokens)

    def _logits(self, tokens):
        positions = self._scheduler.inputs.positions
        return self._model(tokens[None], position_ids=positions[None], use_cache=False).logits[0]

    def _attend(self, module, q, k, v, mask, **_):
        q, k, v = (states[0].transpose(0, 1) for states in (q, k, v))
        pages = self._pools[module.layer_idx]
        append(k, v, self._scheduler.inputs.slot_mapping, *pages)
        return self._scheduler.attend(q.contiguous(), pages)[None], None
