"""The output type of a defense, and functions that apply it to a graph or a task."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from ray_fair.core.stages import StageOutput
from ray_fair.node.graph import Edit, Graph
from ray_fair.node.task import Task


@dataclass(frozen=True, kw_only=True, eq=False)
class Protection:
    """The result of a defense: a graph perturbation, masked training labels, or both."""

    edit: Edit = field(default_factory=Edit)
    """The perturbation. New nodes are numbered from the clean graph's node count."""
    masked: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """The indices of the training nodes whose labels are excluded from the loss."""

    def to_output(self) -> StageOutput:
        """Serialize as a stage output, with node and edge counts as its metrics."""
        edit_output = self.edit.to_output()
        metrics = {**edit_output.metrics, "nodes_masked": len(self.masked)}
        return StageOutput({**edit_output.arrays, "masked": self.masked}, metrics)

    @classmethod
    def from_output(cls, output: StageOutput) -> Self:
        """Deserialize the result of `to_output`."""
        arrays = dict(output.arrays)
        masked = arrays.pop("masked")
        return cls(edit=Edit.from_output(StageOutput(arrays)), masked=masked)


def shift_new_nodes(edit: Edit, first_index: int, offset: int) -> Edit:
    """Add `offset` to the node indices in `edit.added` that are at least `first_index`."""
    return replace(edit, added=edit.added + offset * (edit.added >= first_index))


def build_perturbed_graph(clean: Graph, attack: Edit | None, defense: Protection | None) -> Graph:
    """Apply `attack` and then `defense` to `clean`. The defense's nodes are numbered last."""
    graph = clean.apply_edit(attack) if attack else clean
    if defense is None:
        return graph
    edit = shift_new_nodes(defense.edit, len(clean), len(graph) - len(clean))
    # The defense was computed on the training graph. Under another setting, `graph` may lack nodes
    # that it refers to, or already contain edges that it adds.
    node_count = len(graph) + len(edit.serves)
    is_new = ~np.isin(edit.added @ (node_count, 1), graph.edges @ (node_count, 1))
    removed = edit.removed[edit.removed[:, 1] < len(graph)]
    return graph.apply_edit(replace(edit, added=edit.added[is_new], removed=removed))


def build_perturbed_task(clean: Task, attack: Edit | None, defense: Protection | None) -> Task:
    """Return `clean` with both perturbations applied and the masked training nodes removed."""
    train = clean.train.exclude_nodes(defense.masked) if defense else clean.train
    return replace(clean, graph=build_perturbed_graph(clean.graph, attack, defense), train=train)
