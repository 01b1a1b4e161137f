"""Editors and notebooks read the signatures of the documented functions."""

import inspect

import pytest

from ray_fair import load_results, run
from ray_fair.data.sources import load_dataset


@pytest.mark.parametrize(
    ("function", "first_parameter"),
    [(run, "values"), (load_results, "space"), (load_dataset, "dataset")],
)
def test_signature_is_readable_despite_lazy_imports(function, first_parameter):
    assert next(iter(inspect.signature(function).parameters)) == first_parameter
