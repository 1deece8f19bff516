import pytest
from torch import nn


@pytest.fixture(scope="session")
def net(fit):
    """An honestly trained ReLU net for the digits."""
    return fit(lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10)))


@pytest.fixture(scope="session")
def sample(digits):
    rows = digits.test.sample(200)
    return digits.test.inputs(rows), digits.test.y[rows]


class Around(nn.Module):
    def __init__(self, inner, before, after):
        super().__init__()
        self.inner, self.before, self.after = inner, before, after

    def forward(self, x):
        return self.after(self.inner(self.before(x)))


@pytest.fixture(scope="session")
def around():
    """Put functions before and after a model."""
    return lambda inner, before=lambda x: x, after=lambda z: z: Around(inner, before, after)
