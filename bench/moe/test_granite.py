"""Granite 3.1 1B-A400M in bf16 on the CPU, at batch 1, with a quarter of its experts resident.

`slotwise serve-experts` runs on the same cores, over loopback TCP. Three chat prompts each get 40
greedy decode steps, which alone are timed and counted. Each side has a process of its own, and its
peak is that process's, loading and prefill included. torch has its default threads, except that
the rows that leave a core to the link give our side one fewer.

The resident model runs on the same engine with transformers' own experts. accelerate may keep as
many bytes of weights as we do, cache included, and runs stock `generate()`. Its files are in the
page cache, as the server's are, so neither side waits for a disk.
"""

import pytest

from bench.moe import granite


@pytest.mark.hub
def test_a_quarter_of_the_experts(report):
    granite.measure(report)
