"""The `slotwise` command. Nothing here loads torch: each command imports what it needs."""

import sys
import warnings
from importlib import metadata
from typing import Annotated, Any, NoReturn

import typer

from slotwise.rdma import PeerError
from slotwise.rdma.status import printable
from slotwise.serving.cli import doctor, generate, servers, status, stores

# Older typer takes this class from click, and newer typer from a private copy of click.
UsageError: Any = typer.BadParameter.__base__

app = typer.Typer(
    help="A paged KV cache that lives on the GPU, and model weights streamed over RDMA.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(generate.generate)
app.command()(stores.pack)
app.command()(stores.verify)
app.command()(stores.split)
app.command()(servers.serve_experts)
app.command()(servers.serve_weights)
app.command()(status.status)
app.command()(doctor.doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
        print("slotwise", metadata.version("slotwise"))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Declares the options that come before a command."""


def main() -> None:
    """Exits with 2 for a mistyped option, 1 for a fault, and 128 plus its number for a signal."""
    warnings.formatwarning = lambda message, *_, **__: f"slotwise: {message}\n"
    try:
        sys.exit(app(sys.argv[1:] or ["--help"], prog_name="slotwise", standalone_mode=False))
    except UsageError as error:
        _fail(error.format_message(), error.exit_code)
    except (ValueError, OSError, PeerError) as error:
        _fail(str(error))
    except ModuleNotFoundError as error:  # A server may be installed without torch.
        _fail(f"this command needs {error.name}: install slotwise with its dependencies")
    except MemoryError as error:
        _fail(f"out of memory. {error}")
    except RuntimeError as error:
        # Without torch, the standard library raised it, as for a path that starts "~typo".
        if sys.modules.get("torch") and not _is_cache_or_memory_error(error):
            raise
        _fail(str(error))


def _is_cache_or_memory_error(error: RuntimeError) -> bool:
    from torch import OutOfMemoryError

    from slotwise.kvcache import KvCacheError

    return isinstance(error, KvCacheError | OutOfMemoryError)


def _fail(message: str, exit_status: int = 1) -> NoReturn:
    print("slotwise:", *map(printable, message.split()), file=sys.stderr)
    sys.exit(exit_status)
