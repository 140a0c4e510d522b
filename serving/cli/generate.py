"""`slotwise generate`: from options to a loaded model and its tokenized prompts."""

import os
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from slotwise.rdma.transport.tls import client_context
from slotwise.serving.cli.prompts import encode, gather_prompts, gather_stops
from slotwise.serving.cli.status import ClientCert, ClientKey, ServerCa

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_BATCH = 256

Dtype = Literal["auto", "float32", "bfloat16", "float16", "fp32", "bf16", "fp16"]
_SHORT_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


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
    import torch

    place = _choose_device(device)
    if kernels == "triton" and place.type == "cpu":
        os.environ["TRITON_INTERPRET"] = "1"  # It must be set before Triton is imported.

    from safetensors import SafetensorError
    from transformers.utils.logging import disable_progress_bar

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
    config = _open_config(model)
    tokenizer = _open_tokenizer(os.path.expanduser(tokenizer_name or model), config)
    raw = raw or not tokenizer.chat_template
    jobs = []
    sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "logprobs": logprobs}
    for index, prompt in enumerate(given):
        token_ids = encode(tokenizer, prompt, raw)
        # A turn of a chat starts afresh, and raw text joins its prompt.
        answer = Answer(tokenizer, token_ids if raw else [], stops)
        own = {"max_new_tokens": max_new_tokens, "seed": None if seed is None else seed + index}
        jobs.append(Job(prompt, token_ids, answer, sampling | own))

    try:
        loaded: Any = load_model(
            model,
            experts=",".join(experts) if experts else None,
            expert_cache=expert_cache,
            weights=weights,
            dtype=_choose_dtype(dtype, place, config, streamed=bool(experts or weights)),
            device=str(place),
            tls=tls,
        )
    except SafetensorError as error:
        raise ValueError(f"the weights of {model!r} are damaged: {error}") from error
    try:
        if experts and place.type == "cpu":
            _reserve_a_core_for_transfers()
        _apply_generation_options(loaded, repetition_penalty, ignore_generation_config)
        lengths = [len(job.token_ids) + max_new_tokens - 1 for job in jobs]
        try:
            engine = Engine(
                loaded,
                **_sizes(loaded, lengths, page_size, num_pages, memory),
                draft_tokens=draft_tokens,
                compile=compile,
                kernels=kernels,
                cascade=cascade,
                kv_dtype=torch.float8_e4m3fn if fp8_kv else None,
            )
        except UnsupportedFeature as refusal:
            if is_attached(loaded) and not (experts or weights):
                raise
            # `load_model` has already given the cause for a model that it could not attach.
            cause = f"{refusal}. " if is_attached(loaded) else ""
            warnings.warn(
                f"{cause}Prompts run one at a time, with no pages or drafts", stacklevel=1
            )
            run_transformers(loaded, jobs, as_json)
        else:
            run_engine(engine, jobs, as_json)
    finally:
        if experts:
            loaded.streamed_experts.close()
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


def _apply_generation_options(model: Any, repetition_penalty: float | None, ignore: bool) -> None:
    from transformers import GenerationConfig

    from slotwise.serving.engine.config import refused_settings

    if ignore:
        model.generation_config = GenerationConfig(
            eos_token_id=model.generation_config.eos_token_id
        )
    if names := refused_settings(model.generation_config):
        raise ValueError(
            f"the model's generation config sets {' and '.join(names)}, which this command cannot "
            "apply: pass --ignore-generation-config"
        )
    if repetition_penalty is not None:
        model.generation_config.repetition_penalty = repetition_penalty


def _reserve_a_core_for_transfers() -> None:
    """Otherwise torch's parallel operations wait for a thread that the transfers displaced."""
    import torch

    if not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        torch.set_num_threads(max(1, torch.get_num_threads() - 1))


def _choose_dtype(
    name: str, device: "torch.device", config: "PreTrainedConfig", streamed: bool
) -> "torch.dtype | str":
    import torch

    if name != "auto":
        return getattr(torch, _SHORT_DTYPES.get(name, name))
    if streamed:
        return "auto"  # The server's dtype is kept.
    if device.type == "cpu":
        return torch.float32
    return torch.float16 if config.dtype == torch.float16 else torch.bfloat16


def _open_config(name: str) -> "PreTrainedConfig":
    from slotwise.serving.moe.meta_model import load_config

    if Path(name).exists() and not Path(name, "config.json").exists():
        raise ValueError(f"{name!r} is not a model folder: it has no config.json")
    try:
        return load_config(name)
    except OSError as error:
        if Path(name).exists():
            raise
        raise ValueError(
            f"found no model {name!r}: it is not a folder, and the hub did not give it "
            "(check the name, your login and the network)"
        ) from error


def _open_tokenizer(name: str, config: "PreTrainedConfig") -> "PreTrainedTokenizerBase":
    from transformers import AutoTokenizer

    try:
        if _needs_own_code(name):
            raise ValueError(
                "it needs the model's own code, which slotwise never runs. Pass --tokenizer with "
                "a name or a folder that has it as tokenizer.json"
            )
        tokenizer = AutoTokenizer.from_pretrained(
            name, config=config, trust_remote_code=False, clean_up_tokenization_spaces=False
        )
    except (OSError, ValueError) as error:
        raise ValueError(f"{name!r} has no usable tokenizer: {error}") from error
    # For some families transformers makes up an empty one when the files are missing.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ValueError(f"{name!r} has no usable tokenizer: its files are missing")
    return tokenizer


def _needs_own_code(name: str) -> bool:
    """transformers would guess how to split text for a bare vocabulary, and give wrong tokens."""
    from transformers.models.auto import tokenization_auto
    from transformers.utils import cached_file

    stated = tokenization_auto.get_tokenizer_config(name)
    is_known = tokenization_auto.tokenizer_class_from_name(stated.get("tokenizer_class") or "")
    if is_known or "auto_map" not in stated:
        return False
    for file in ("tokenizer.json", "tokenizer.model"):
        with suppress(OSError):
            if cached_file(name, file):
                return False
    return True


def _sizes(
    model: "PreTrainedModel",
    lengths: list[int],
    page_size: int,
    num_pages: int | None,
    memory: str | None,
) -> dict[str, Any]:
    """Returns the sizes of an engine that is no larger than these requests need."""
    from slotwise.serving.hf.pool import affordable_pages
    from slotwise.serving.hf.rope import longest_context

    longest = max(1, min(max(lengths), longest_context(model)))
    if num_pages is None and memory is None:
        needed = sum(min(length, longest) // page_size + 2 for length in lengths)
        # Measuring costs a full step, which a job that plainly fits need not wait for.
        fits = needed <= affordable_pages(model, page_size)
        num_pages, memory = (needed, None) if fits else (None, "auto")
    return {
        "max_batch": min(len(lengths), MAX_BATCH),
        "max_seq_len": longest,
        "page_size": page_size,
        "num_pages": num_pages,
        "memory": memory,
    }
