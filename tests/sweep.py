"""Runs a tiny random model of every causal architecture on slotwise, against stock transformers.

    python -m tests.sweep                  all of them
    python -m tests.sweep llama gpt_oss    only these

Prints a line for each, and then the counts. Exits with 1 if any is WRONG or a CRASH.

    same      stock's greedy tokens, and its logits within TOLERANCE, in fp32
    unpaged   the same, but generate() ended on a cache of the model's own
    refused   UnsupportedFeature, with the feature's name
    CRASH     any other exception
    WRONG     no exception, and other logits or tokens
    unbuilt   stock could not build or run our tiny config, which says nothing of slotwise
"""

import io
import resource
import signal
import sys
import warnings
from collections import Counter
from contextlib import contextmanager, redirect_stdout
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
import transformers

from slotwise.serving import Engine, UnsupportedFeature, attach, detach
from slotwise.serving.engine.model_watch import Inventory
from slotwise.serving.hf.inspection import cache_argument
from slotwise.serving.hf.paged_cache import PagedCache
from tests.serving.architectures import NAMES, build
from tests.serving.tiny import left_padded

VERDICTS = ("same", "unpaged", "refused", "CRASH", "WRONG", "unbuilt")
NEW_TOKENS = 6
TOLERANCE = 1e-3  # of the largest logit
SECONDS, MAX_BYTES = 60, 12 << 30


class Outcome(NamedTuple):
    verdict: str
    reason: str = ""


class Generated(NamedTuple):
    tokens: list
    logits: torch.Tensor  # [rows, new tokens, vocabulary]
    is_paged: bool


def make_prompts():
    """Past the window and two pages; past one page; within both."""
    generator = torch.Generator().manual_seed(1)
    return [torch.randint(10, 200, (n,), generator=generator).tolist() for n in (37, 21, 3)]


PROMPTS = make_prompts()


def generate(model, prompts):
    out = model.generate(
        **left_padded(prompts, model.device),
        max_new_tokens=NEW_TOKENS,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    tokens = out.sequences[:, max(map(len, prompts)) :].tolist()
    cache = getattr(out, cache_argument(model), None) or out.past_key_values
    return Generated(tokens, torch.stack(out.logits, 1), isinstance(cache, PagedCache))


def generate_alone(model):
    runs = [generate(model, [prompt]) for prompt in PROMPTS]
    return Generated(
        [run.tokens[0] for run in runs], torch.cat([run.logits for run in runs]), False
    )


def judge(same_tokens, gap, stock):
    error = float(gap / stock.logits.abs().max())
    if same_tokens and error <= TOLERANCE:
        return Outcome("same")
    tokens = "same" if same_tokens else "other"
    return Outcome("WRONG", f"logits off by {error:.2g}, {tokens} tokens")


def check_attach(model, stock, **settings):
    """One left-padded batch, against the same batch on stock."""
    attach(model, **settings)
    try:
        ours = generate(model, PROMPTS)
    finally:
        detach(model)
    outcome = judge(ours.tokens == stock.tokens, (ours.logits - stock.logits).abs().max(), stock)
    return Outcome("unpaged") if outcome.verdict == "same" and not ours.is_paged else outcome


def check_engine(model, alone, **settings):
    """Packed and chunked, and then again from shared prefixes, against each prompt alone."""
    engine = Engine(model, **{"num_pages": 32, "max_seq_len": 64, "prefill_tokens": 24} | settings)
    seen = []
    # The engine gives no logits, so each of stock's must be near one that its model returned.
    with model.register_forward_hook(lambda _, __, out: seen.append(out.logits[0].clone())):
        runs = [engine.generate(PROMPTS, NEW_TOKENS, stop_tokens=[]) for _ in range(2)]
    gaps = torch.cdist(alone.logits.flatten(0, 1), torch.cat(seen), p=torch.inf)
    if engine._config.share_prefixes and not engine.stats.prefix_hit_tokens:
        return Outcome("WRONG", "an unchanged model reused no prefix")
    if opaque := check_reloaded(model):
        return Outcome("WRONG", f"once saved and loaded, it keeps no prefix: {opaque}")
    return judge(runs == [alone.tokens] * 2, gaps.amin(1).max(), alone)


@contextmanager
def time_limit():
    def expire(*_):
        raise TimeoutError(f"over {SECONDS} s")

    signal.signal(signal.SIGALRM, expire)
    signal.alarm(SECONDS)
    try:
        yield
    finally:
        signal.alarm(0)


def brief(error):
    return f"{type(error).__name__}: {' '.join(str(error).split())[:140]}"


def check_reloaded(model):
    """`from_pretrained` leaves attributes on a model, and none may cost it its prefixes."""
    with TemporaryDirectory() as folder:
        try:
            model.save_pretrained(folder)
            loaded = type(model).from_pretrained(folder)
        except Exception:  # Stock cannot save or load every tiny config.
            return None
        return Inventory(loaded).opaque


def attempt(check, *arguments):
    try:
        with time_limit():
            return check(*arguments)
    except UnsupportedFeature as error:
        return Outcome("refused", str(error).removeprefix("slotwise does not support "))
    except Exception as error:
        return Outcome("CRASH", brief(error))


def sweep(name):
    """The outcomes for attach and for Engine."""
    model = None
    try:
        with time_limit():
            model = build(name)
            stock, alone = generate(model, PROMPTS), generate_alone(model)
            if not stock.logits.isfinite().all():
                raise ValueError("stock's logits are not finite")
    except Exception as error:
        # A refusal needs no reference, so it counts even for a model that stock cannot run.
        early = attempt(attach, model) if model is not None else None
        is_refused = early is not None and early.verdict == "refused"
        return [early if is_refused else Outcome("unbuilt", brief(error))] * 2
    return [attempt(check_attach, model, stock), attempt(check_engine, model, alone)]


def main(names):
    if unknown := [name for name in names if name not in NAMES]:
        sys.exit(f"unknown architecture: {', '.join(unknown)}")
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    counts = {"attach": Counter(), "Engine": Counter()}
    for name in names:
        with redirect_stdout(io.StringIO()):  # Reformer prints its warnings
            outcomes = dict(zip(counts, sweep(name), strict=True))
        for way, outcome in outcomes.items():
            counts[way][outcome.verdict] += 1
        verdicts = " ".join(f"{way}={outcome.verdict:8}" for way, outcome in outcomes.items())
        reasons = dict.fromkeys(outcome.reason for outcome in outcomes.values() if outcome.reason)
        print(f"{name:32} {verdicts} {' | '.join(reasons)}".rstrip(), flush=True)
    print(f"{len(names)} architectures, transformers {transformers.__version__}")
    for way, count in counts.items():
        print(f"{way}: " + ", ".join(f"{count[verdict]} {verdict}" for verdict in VERDICTS))
    return any(count["CRASH"] or count["WRONG"] for count in counts.values())


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or NAMES))
