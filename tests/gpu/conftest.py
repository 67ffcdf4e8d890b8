"""Skips every test in this directory on a machine without a usable GPU."""

import pytest

from steadfit.core.cuda import is_cuda_usable


@pytest.fixture(scope="session", autouse=True)
def require_gpu():
    if not is_cuda_usable():
        pytest.skip("Requires a CUDA GPU.")
