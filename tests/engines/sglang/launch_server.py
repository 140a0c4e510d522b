"""`python -m sglang.launch_server` on a CPU. Each process that it spawns imports this first."""

import runpy
import sys

import tests.engines.sglang.cpu  # noqa: F401

if "--cuda-graph-backend-decode=full" in sys.argv:
    from tests.engines.sglang.graphs import record_graphs

    record_graphs()

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
