import pytest

from slotwise.kernels.sets import KERNEL_SETS
from tests.kernels.programs import Guards, scheduled


@pytest.fixture(params=["torch", "forward", "reversed", "shuffled"])
def run(request, device):
    """The twins, then the Triton kernels with their programs in each order."""
    if request.param == "torch":
        yield KERNEL_SETS["torch"]
    elif device == "cuda" and request.param != "forward":
        pytest.skip("a GPU chooses its own order")
    else:
        with scheduled(request.param):
            yield KERNEL_SETS["triton"]


@pytest.fixture
def guards():
    guards = Guards()
    yield guards
    guards.check()
