import pytest

from tests.harness import needs_cuda

each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
