"""The values of `setting`, which selects whether training, testing or both use the attack."""

from dataclasses import dataclass

from ray_fair.node.method import NodeMethod


@dataclass(frozen=True, kw_only=True)
class AttackSetting(NodeMethod):
    """The phases of a run that use the attacked graph."""

    attacks_training: bool
    """Whether training and validation use the attacked graph."""
    attacks_test: bool
    """Whether testing uses the attacked graph."""


SETTINGS = {
    "poisoning": AttackSetting(
        summary="Train and test on the attacked graph",
        attacks_training=True,
        attacks_test=True,
    ),
    "evasion": AttackSetting(
        summary="Train on the clean graph and test on the attacked graph",
        attacks_training=False,
        attacks_test=True,
    ),
    "true_poisoning": AttackSetting(
        summary="Train on the attacked graph and test on the clean graph",
        attacks_training=True,
        attacks_test=False,
    ),
}
