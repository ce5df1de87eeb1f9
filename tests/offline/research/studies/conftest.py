import pytest
import torch


@pytest.fixture
def noise():
    generator = torch.Generator().manual_seed(0)
    return lambda *shape: torch.randn(shape, generator=generator)


@pytest.fixture
def draw():
    generator = torch.Generator().manual_seed(1)
    return lambda choices, count: torch.randint(choices, (count,), generator=generator)
