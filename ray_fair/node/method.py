"""The base class of catalog entries for node classification."""

from dataclasses import dataclass

from ray_fair.core.registry import Method


@dataclass(frozen=True, kw_only=True)
class NodeMethod(Method):
    """A model, attack, defense or setting, with its requirements on the dataset."""

    needs_two_classes: bool = False
    needs_two_groups: bool = False
