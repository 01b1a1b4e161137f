"""The pytest plugin of `make test-gpu`: `-m cuda` selects the tests that have `needs_cuda`."""

import pytest


def pytest_configure(config):
    config.addinivalue_line("markers", "cuda: the test needs a GPU")


def pytest_sessionstart(session):
    # Imported after tests/conftest.py has set the environment.
    import torch

    if not torch.cuda.is_available() and not session.config.option.collectonly:
        pytest.exit(f"The GPU tests need a GPU, and torch {torch.__version__} finds none.", 1)


def pytest_itemcollected(item):
    from tests.harness import needs_cuda

    if needs_cuda.mark in item.iter_markers("skipif"):
        item.add_marker("cuda")
