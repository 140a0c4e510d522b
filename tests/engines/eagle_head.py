"""A tiny EAGLE head whose drafts are right only if its attention is.

It is random but for its last matrix, which is solved so that it gives the target's next hidden
state all along the test's continuations. The fit is exact and does not generalise, so a head that
sees other keys drafts other tokens. It needs fp32.
"""

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaModel

from tests.engines import models


@torch.no_grad()
def eagle(folder, model):
    """For a `ServedModel` whose logits are its hidden state times its `lm_head`."""
    stock = models.stock(model.checkpoint)
    head = Head(stock.config)
    mlp, inputs, outputs = head.layers[0].mlp, [], []
    mlp.down_proj.weight.zero_()
    mlp.down_proj.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0, first:]))
    for first, embeddings, states in continuations(stock, model):
        outputs.append((states[:, 1:] - head(embeddings[:, 1:], states[:, :-1]))[0, first:])
    fitted = torch.cat(inputs).double().pinverse() @ torch.cat(outputs).double()
    mlp.down_proj.weight.copy_(fitted.T)

    head.config.save_pretrained(folder)
    save_file(head.state_dict(), folder / "model.safetensors")
    return folder


def continuations(stock, model):
    """Each prompt's last position, and the embeddings and hidden states of it and its answer.

    They go on past the answer, since the last step drafts tokens that nobody asked for.
    """
    answered = [x + y for x, y in zip(model.prompts, model.expected, strict=True)]
    more = models.greedy(stock, answered)
    for prompt, start, rest in zip(model.prompts, answered, more, strict=True):
        tokens = torch.tensor([start + rest])
        yield len(prompt) - 1, stock.model.embed_tokens(tokens), stock.model(tokens)[0]


class Head(LlamaModel):
    """One layer with no norm before or after it. The engines lend it the target's embeddings."""

    def __init__(self, of_target):
        shared = "vocab_size", "hidden_size", "max_position_embeddings"
        config = LlamaConfig(
            architectures=["LlamaForCausalLM"],
            num_hidden_layers=1,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=64,
            intermediate_size=512,  # far more than the states to fit
            initializer_range=0.25,  # so that attention outweighs the residual
            dtype="float32",
            **{name: getattr(of_target, name) for name in shared},
        )
        torch.manual_seed(0)
        super().__init__(config)
        del self.embed_tokens
        self.layers[0].input_layernorm = self.norm = torch.nn.Identity()
        self.fc = torch.nn.Linear(2 * config.hidden_size, config.hidden_size)
        self.fc.bias.data.zero_()  # SGLang has one, and vLLM does not

    def forward(self, embeddings, states, **options):
        """From each hidden state and the token that it gave, the next hidden state."""
        inputs = self.fc(torch.cat([embeddings, states], dim=-1))
        return super().forward(inputs_embeds=inputs, use_cache=False, **options)[0]
