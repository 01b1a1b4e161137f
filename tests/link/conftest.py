from functools import cache

import pytest

from tests.link.factories import allow_weak_oracle, get_shared_runner, save_small_model


@pytest.fixture
def runner():
    return get_shared_runner()


@pytest.fixture
def weak_oracle(monkeypatch):
    """Lets the `strict` protocol accept an oracle of any validation AUC."""
    allow_weak_oracle(monkeypatch)


@pytest.fixture(scope="session")
def get_model_directory(tmp_path_factory):
    """Maps a Transformers model type to the read-only directory of a small model."""
    return cache(lambda name: save_small_model(name, tmp_path_factory.mktemp(name)))
