import pytest

from bench.kvcache.timing import REHEARSAL
from tests.kvcache.flashinfer_stand_in import flashinfer

__all__ = ["flashinfer"]


@pytest.fixture(scope="module")
def times():
    """Microseconds by case and contender. Peers come first, so that later ones find them."""
    return {}


@pytest.fixture
def record(report, case):
    """`report`, except in a rehearsal."""
    return (lambda *figure, **details: None) if case == REHEARSAL else report
