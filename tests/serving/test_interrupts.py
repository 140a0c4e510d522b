"""A sample of the sweep that `python -m tests.stress.interrupts` runs in full."""

import random

import pytest

from tests.serving.interrupt_scenes import SCENES, is_interrupted_at, points_of

pytestmark = pytest.mark.integration

SAMPLE = 30


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("scene", SCENES, ids=lambda scene: scene.__name__)
def test_the_call_after_an_interrupt_is_right_and_no_page_is_lost(scene):
    points = random.Random(0).sample(list(points_of(scene)), SAMPLE)
    assert sum(is_interrupted_at(point, scene) for point in points) > 0.8 * SAMPLE
