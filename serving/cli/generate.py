"""`slotwise generate`: from options to an engine with requests in it."""

import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_PROMPT = "Explain in two sentences why the sky is blue."
MAX_BATCH = 256

Dtype = Literal["auto", "float32", "bfloat16", "float16", "fp32", "bf16", "fp16"]
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def generate(
    prompts: Annotated[list[str] | None, Argument(metavar="[PROMPT]...")] = None,
    model: Annotated[str, Option(help="A Hugging Face name, or a folder.")] = DEFAULT_MODEL,
    max_new_tokens: Annotated[int, Option(min=1)] = 128,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(min=0, max=1)] = 1.0,
    seed: Annotated[int | None, Option(min=0, help="Prompt i samples with seed + i.")] = None,
    raw: Annotated[bool, Option("--raw", help="Do not apply the chat template.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object at the end.")] = False,
    dtype: Annotated[Dtype, Option(help="auto: float32 on a CPU, 16 bits on a GPU.")] = "auto",
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    kernels: Annotated[
        Literal["auto", "triton", "torch"], Option(help="triton on a CPU is interpreted, and slow.")
    ] = "auto",
    page_size: Annotated[int, Option(min=1, help="Tokens in a page.")] = 16,
    num_pages: Annotated[int | None, Option(min=1, help="The pool's size in pages.")] = None,
    memory: Annotated[str | None, Option(help="The pool's size, as 2GiB or 25%.")] = None,
    fp8_kv: Annotated[bool, Option("--fp8-kv", help="Cache keys and values in FP8.")] = False,
    experts: Annotated[
        str | None, Option(metavar="HOST:PORT|STORE", help="Stream MoE experts from here.")
    ] = None,
    expert_cache: Annotated[str, Option(help="Experts kept resident, as 25% or 2GiB.")] = "25%",
    weights: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Load the other weights from this server.")
    ] = None,
) -> None:
    """Generate text for each prompt, all in one continuous batch."""
    if num_pages is not None and memory is not None:
        raise ValueError("give --num-pages or --memory, not both")
    import torch

    place = _choose_device(device)
    if kernels == "triton" and place.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # read when transformers imports triton, just below

    from safetensors import SafetensorError
    from transformers.utils.logging import disable_progress_bar

    from slotwise.kvcache.sizes import parse_size
    from slotwise.serving.cli.output import Job, print_json, print_summary, print_text
    from slotwise.serving.engine import Engine
    from slotwise.serving.loading import load_model
    from slotwise.serving.request import check_sampling

    # Mistakes that need no model are reported before one is loaded.
    check_sampling(temperature, top_p)
    if memory is not None:
        parse_size(memory, whole=2**40)
    if not sys.stderr.isatty():
        disable_progress_bar()
    model = os.path.expanduser(model)
    config, tokenizer = _open(model)
    jobs = [Job(text, _encode(tokenizer, text, raw)) for text in prompts or [DEFAULT_PROMPT]]

    try:
        loaded: Any = load_model(
            model,
            experts=experts,
            expert_cache=expert_cache,
            weights=weights,
            dtype=_choose_dtype(dtype, place, config, streamed=bool(experts or weights)),
            device=str(place),
        )
    except SafetensorError as error:
        raise ValueError(f"the weights of {model!r} are damaged: {error}") from error
    try:
        lengths = [len(job.token_ids) + max_new_tokens - 1 for job in jobs]
        engine = Engine(
            loaded,
            **_sizes(loaded, lengths, page_size, num_pages, memory),
            kernels=kernels,
            kv_dtype=torch.float8_e4m3fn if fp8_kv else None,
        )
        for index, job in enumerate(jobs):
            sampling = {"temperature": temperature, "top_p": top_p}
            job.submit(
                engine, max_new_tokens, seed=None if seed is None else seed + index, **sampling
            )
        stats = (print_json if as_json else print_text)(engine, tokenizer, jobs)
    finally:
        if experts:
            loaded.streamed_experts.close()
    print_summary(stats)
    if any(job.error for job in jobs):
        raise typer.Exit(1)


def _choose_device(name: str) -> "torch.device":
    import torch

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name == "auto":
        return torch.device("cuda" if gpus else "cpu")
    if name.lower() not in choices:
        raise ValueError(f"there is no device {name!r}: torch sees {', '.join(choices)}")
    return torch.device(name.lower())


def _choose_dtype(
    name: str, device: "torch.device", config: "PreTrainedConfig", streamed: bool
) -> "torch.dtype | str":
    import torch

    if name != "auto":
        return getattr(torch, _SHORT_DTYPES.get(name, name))
    if streamed:
        return "auto"  # whatever the server holds
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16


def _open(name: str) -> "tuple[PreTrainedConfig, PreTrainedTokenizerBase]":
    from transformers import AutoConfig, AutoTokenizer

    if Path(name).exists() and not Path(name, "config.json").exists():
        raise ValueError(f"{name!r} is not a model folder: it has no config.json")
    try:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    except OSError as error:
        if Path(name).exists():
            raise
        raise ValueError(
            f"found no model {name!r}: it is not a folder, and the hub did not give it "
            "(check the name, your login and the network)"
        ) from error
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name, trust_remote_code=False, clean_up_tokenization_spaces=False
        )
    except ValueError as error:
        raise ValueError(f"{name!r} has no usable tokenizer: {error}") from error
    # For some families transformers makes up an empty one when the files are missing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{name!r} has no usable tokenizer: its files are missing")
    return config, tokenizer


def _encode(tokenizer: "PreTrainedTokenizerBase", text: str, raw: bool) -> list[int]:
    text.encode()  # names bytes that are not UTF-8, which the tokenizer would not
    if raw or not tokenizer.chat_template:
        return tokenizer(text).input_ids
    chat = [{"role": "user", "content": text}]
    encoded: Any = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)
    return encoded.input_ids


def _sizes(
    model: "PreTrainedModel",
    lengths: list[int],
    page_size: int,
    num_pages: int | None,
    memory: str | None,
) -> dict[str, Any]:
    """An engine no larger than these requests need."""
    from slotwise.serving.engine import affordable_pages
    from slotwise.serving.probe import context_length

    longest = max(1, min(max(lengths), context_length(model) or 2**20, 2**20))
    if num_pages is None and memory is None:
        needed = sum(min(length, longest) // page_size + 2 for length in lengths)
        num_pages = min(needed, affordable_pages(model, page_size))
    return {
        "max_batch": min(len(lengths), MAX_BATCH),
        "max_seq_len": longest,
        "page_size": page_size,
        "num_pages": num_pages,
        "memory": memory,
    }
