import pytest

from tests.conftest import EMULATED
from tests.kernels.programs import Guards, scheduled


@pytest.fixture(
    params=["torch", "forward", "reversed", pytest.param("shuffled", marks=pytest.mark.compiled)]
)
def torch_or_triton(request, device):
    """For `Launcher.using`: "torch", then "triton" with its programs run in each order."""
    if request.param == "torch":
        yield "torch"
    elif EMULATED:  # it shuffles blocks itself
        yield "triton"
    elif device == "cuda" and request.param != "forward":
        pytest.skip("a GPU chooses its own order")
    else:
        with scheduled(request.param):
            yield "triton"


@pytest.fixture
def guards():
    guards = Guards()
    yield guards
    guards.check()
