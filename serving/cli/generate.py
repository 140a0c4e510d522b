"""`slotwise generate`: from options to a loaded model and its tokenized prompts."""

import os
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from slotwise.rdma.transport.tls import client_context
from slotwise.serving.cli.prompts import encode, gather_prompts, gather_stops
from slotwise.serving.cli.status import ClientCert, ClientKey, ServerCa

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Dtype = Literal["auto", "float32", "bfloat16", "float16", "fp32", "bf16", "fp16"]


def generate(
    prompts: Annotated[list[str] | None, Argument(metavar="[PROMPT]...")] = None,
    prompt_file: Annotated[
        list[Path] | None,
        Option(help="A file that holds a prompt, or a .jsonl file of many; - is standard input."),
    ] = None,
    lines: Annotated[
        bool, Option("--lines", help="Each line of a file or a pipe is a prompt.")
    ] = False,
    model: Annotated[str, Option(help="A Hugging Face name, or a folder.")] = DEFAULT_MODEL,
    max_new_tokens: Annotated[int, Option(min=1)] = 128,
    temperature: Annotated[float, Option(min=0, help="0 is greedy.")] = 0.0,
    top_p: Annotated[float, Option(min=0, max=1)] = 1.0,
    seed: Annotated[int | None, Option(min=0, help="Prompt i samples with seed + i.")] = None,
    raw: Annotated[bool, Option("--raw", help="Do not apply the chat template.")] = False,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object at the end.")] = False,
    dtype: Annotated[
        Dtype, Option(help="auto: float32 on a CPU, 16 bits on a GPU, as stored if streamed.")
    ] = "auto",
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    kernels: Annotated[
        Literal["auto", "triton", "torch"], Option(help="triton on a CPU is interpreted, and slow.")
    ] = "auto",
    page_size: Annotated[int, Option(min=1, help="Tokens in a page.")] = 16,
    num_pages: Annotated[int | None, Option(min=1, help="The pool's size in pages.")] = None,
    memory: Annotated[str | None, Option(help="The pool's size, as 2GiB, 25% or auto.")] = None,
    fp8_kv: Annotated[bool, Option("--fp8-kv", help="Cache keys and values in FP8.")] = False,
    experts: Annotated[
        list[str] | None,
        Option(metavar="HOST:PORT,...|STORE", help="Stream MoE experts from here."),
    ] = None,
    expert_cache: Annotated[str, Option(help="Experts kept resident, as 25% or 2GiB.")] = "25%",
    weights: Annotated[
        list[str] | None, Option(metavar="HOST:PORT,...", help="Load the other weights from here.")
    ] = None,
    top_k: Annotated[int, Option(min=0, help="Sample from so many tokens; 0 is all.")] = 0,
    stop: Annotated[
        list[str] | None, Option(metavar="TEXT", help="End an answer before this. May be repeated.")
    ] = None,
    logprobs: Annotated[
        bool, Option("--logprobs", help="Add each token's log-probability to the JSON.")
    ] = False,
    draft_tokens: Annotated[
        int, Option(min=0, max=63, help="Guess so many tokens a step from the text so far.")
    ] = 0,
    compile: Annotated[
        bool, Option("--compile", help="Fuse the layers' kernels first, which takes a while.")
    ] = False,
    repetition_penalty: Annotated[
        float | None, Option(help="By default the generation config's; 1 is none.")
    ] = None,
    ignore_generation_config: Annotated[
        bool,
        Option("--ignore-generation-config", help="Take only the EOS ids from the model's."),
    ] = False,
    cascade: Annotated[
        bool, Option("--cascade", help="On a GPU, read a prefix that prompts share once a step.")
    ] = False,
    tokenizer_name: Annotated[
        str | None, Option("--tokenizer", help="A name or a folder, if not the model's.")
    ] = None,
    tls_cert: ClientCert = None,
    tls_key: ClientKey = None,
    tls_ca: ServerCa = None,
) -> None:
    """Generate text for each prompt, all in one continuous batch.

    With no prompt given, a pipe on standard input is read.
    """
    if num_pages is not None and memory is not None:
        raise ValueError("give --num-pages or --memory, not both")
    if logprobs and not as_json:
        raise ValueError("--logprobs are printed only with --json")
    tls = client_context(tls_cert, tls_key, tls_ca)
    stops = gather_stops(stop or [])
    given = gather_prompts(prompts or [], prompt_file or [], lines)
    device = _choose_device(device)
    if kernels == "triton" and device == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # It must be set before Triton is imported.

    import torch
    from safetensors import SafetensorError
    from transformers.utils.logging import disable_progress_bar

    from slotwise.serving.cli import model_setup
    from slotwise.serving.cli.answer import Answer
    from slotwise.serving.cli.output import Job
    from slotwise.serving.cli.run import run_engine, run_transformers
    from slotwise.serving.engine.engine import Engine
    from slotwise.serving.engine.memory import is_auto
    from slotwise.serving.engine.request import checked_repetition_penalty, checked_sampling
    from slotwise.serving.errors import UnsupportedFeature
    from slotwise.serving.hf.attach import is_attached
    from slotwise.serving.hf.pool import check_memory
    from slotwise.serving.moe.loader import load_model

    # Mistakes that need no model are reported before one is loaded.
    checked_sampling(temperature, top_p)
    if repetition_penalty is not None:
        checked_repetition_penalty(repetition_penalty)
    check_memory(None if is_auto(memory) else memory, "--memory")
    check_memory(expert_cache if experts else None, "--expert-cache")
    if not sys.stderr.isatty():
        disable_progress_bar()
    model = os.path.expanduser(model)
    config = model_setup.open_config(model)
    tokenizer = model_setup.open_tokenizer(os.path.expanduser(tokenizer_name or model), config)
    raw = raw or not tokenizer.chat_template
    jobs = []
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "logprobs": logprobs}
    for index, prompt in enumerate(given):
        token_ids = encode(tokenizer, prompt, raw)
        # A turn of a chat starts afresh, and raw text joins its prompt.
        answer = Answer(tokenizer, token_ids if raw else [], stops)
        own = {"max_new_tokens": max_new_tokens, "seed": None if seed is None else seed + index}
        jobs.append(Job(prompt, token_ids, answer, sampling | own))

    streamed = bool(experts or weights)
    try:
        loaded: Any = load_model(
            model,
            experts=",".join(experts) if experts else None,
            expert_cache=expert_cache,
            weights=weights,
            dtype=model_setup.choose_dtype(dtype, device, config, streamed),
            device=device,
            tls=tls,
        )
    except SafetensorError as error:
        raise ValueError(f"the weights of {model!r} are damaged: {error}") from error
    try:
        if experts and device == "cpu":
            model_setup.reserve_a_core_for_transfers()
        model_setup.apply_generation_options(loaded, repetition_penalty, ignore_generation_config)
        lengths = [len(job.token_ids) + max_new_tokens - 1 for job in jobs]
        try:
            engine = Engine(
                loaded,
                **model_setup.engine_sizes(loaded, lengths, page_size, num_pages, memory),
                draft_tokens=draft_tokens,
                compile=compile,
                kernels=kernels,
                cascade=cascade,
                kv_dtype=torch.float8_e4m3fn if fp8_kv else None,
            )
        except UnsupportedFeature as refusal:
            if is_attached(loaded) and not streamed:
                raise
            # `load_model` has already given the cause for a model that it could not attach.
            cause = f"{refusal}. " if is_attached(loaded) else ""
            notice = "Prompts run one at a time, with no pages or drafts"
            warnings.warn(cause + notice, stacklevel=1)
            run_transformers(loaded, jobs, as_json)
        else:
            run_engine(engine, jobs, as_json)
    finally:
        if experts:
            loaded.streamed_experts.close()
    if any(job.error for job in jobs):
        raise typer.Exit(1)


def _choose_device(name: str) -> str:
    import torch

    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    choices = ["cpu", "cuda", *gpus] if gpus else ["cpu"]
    if name == "auto":
        return "cuda" if gpus else "cpu"
    if name.lower() not in choices:
        raise ValueError(f"there is no device {name!r}: torch sees {', '.join(choices)}")
    return name.lower()
