import pytest
import torch


@pytest.fixture
def pretend():
    """The pretend GPU, which counts what it is asked to do."""
    if torch.cuda.is_available():
        pytest.skip("there is a GPU")
    pytest.importorskip("triton")
    from pretend_gpu import pretend_gpu

    with pretend_gpu() as device:
        yield device


@pytest.fixture
def cuda(request):
    """A real GPU if there is one, and else the pretend one."""
    if not torch.cuda.is_available():
        request.getfixturevalue("pretend")
    return torch.device("cuda", 0)
