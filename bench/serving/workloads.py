"""What the serving benchmarks share."""

import time
from contextlib import contextmanager
from pydoc_data.topics import topics

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    ContinuousBatchingConfig,
    GenerationConfig,
)

from tests.serving.tiny import left_padded

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm2():
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    model.generation_config.eos_token_id = None  # so that every side does the same work
    return model


def prose():
    """Token ids of English that ships with Python: the language reference behind `help()`."""
    text = " ".join(" ".join(topics[name].split()) for name in ("objects", "execmodel", "types"))
    return AutoTokenizer.from_pretrained(SMOLLM2)(text, verbose=False).input_ids


def timed(work, *arguments):
    """The seconds that `work` takes, and its result."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    result = work(*arguments)
    wait()
    return time.perf_counter() - start, result


# Each of these serves prompts and their numbers of new tokens, and returns the new tokens.


def with_engine(engine, prompts, counts):
    requests = [engine.submit(*request) for request in zip(prompts, counts, strict=True)]
    while engine.busy:
        engine.step()
    return [request.output for request in requests]


def with_generate(model, prompts, counts):
    inputs = left_padded(prompts, model.device)
    out = model.generate(**inputs, max_new_tokens=max(counts), do_sample=False)
    new_tokens = out[:, inputs["input_ids"].shape[1] :].tolist()
    return [tokens[:count] for tokens, count in zip(new_tokens, counts, strict=True)]


def with_batch_manager(manager, prompts, counts):
    names = [
        manager.add_request(prompt, max_new_tokens=count)
        for prompt, count in zip(prompts, counts, strict=True)
    ]
    outputs = {}
    while len(outputs) < len(names):
        result = manager.get_result(timeout=120)
        assert result is not None, "generate_batch gave no result"
        assert result.error is None, result.error
        outputs[result.request_id] = result.generated_tokens
    return [outputs[name] for name in names]


@contextmanager
def batch_manager(model, **settings):
    """What `generate_batch` runs. Used directly, its set-up is not timed and lengths may differ."""
    with model.continuous_batching_context_manager(
        generation_config=GenerationConfig(do_sample=False, eos_token_id=-1),
        continuous_batching_config=ContinuousBatchingConfig(**settings),
        timeout=5,
    ) as manager:
        yield manager
