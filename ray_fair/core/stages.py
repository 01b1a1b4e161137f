"""The interface between the methods and the engine that executes them.

A planner describes one run as a `TrainingStage` whose parents are `Stage`s. Equal descriptions have
equal keys, by which results are shared and resumed.
"""

import hashlib
import json
import pkgutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

import numpy as np

from ray_fair.core.costs import UNKNOWN_COST, Cost
from ray_fair.core.errors import RunError
from ray_fair.core.registry import Params

Arrays = Mapping[str, np.ndarray]


def compute_digest(content: Any) -> str:
    """Return a stable 32-digit hexadecimal hash of JSON values and `Params`."""
    text = json.dumps(content, sort_keys=True, default=Params.model_dump)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@dataclass(frozen=True, kw_only=True, eq=False)
class Stage:
    """Work that runs share, computed as `entry(context, **settings, **hints, **parent_outputs)`."""

    name: str
    entry: str
    version: int | str
    settings: Mapping[str, Any] = field(default_factory=dict)
    """Everything but the parents that can change the output: JSON values and `Params`."""
    parents: Mapping[str, Stage] = field(default_factory=dict)
    hints: Mapping[str, Any] = field(default_factory=dict)
    """Arguments that cannot change the output, such as a directory path. Not part of the key."""
    fine_tunes: bool = False
    """Whether the stage fine-tunes a language model. Such a stage has its own MLflow record."""
    keeps_weights: bool = False
    """Whether the weights are stored regardless of their size, because later stages load them."""
    cost: Cost = UNKNOWN_COST
    pack: str | None = None
    """The batch key: stages with equal `entry` and `pack` can run as one tensor program.

    If `pack` is set, the call is `entry(context, [each stage's arguments])`, which returns a
    `StageOutput` or a `RunError` for each. `pack` covers shapes and step counts; `key` omits it.
    """
    pack_size: int = 1
    """The largest pack size at which batching is faster on a CPU than sequential execution."""
    pack_order: str = ""
    """Members that read the same graph have equal values, and are adjacent in their pack."""

    @cached_property
    def key(self) -> str:
        parents = {role: parent.key for role, parent in self.parents.items()}
        return compute_digest([self.name, self.version, dict(self.settings), parents])

    @property
    def label(self) -> str:
        """The name in messages: a run's model or decoder, or else the stage's name."""
        for key in ("model", "decoder"):
            if key in self.settings:
                method = self.settings[key]
                return f"{key}={method}" if isinstance(method, str) else f"Your {key}"
        return f"The {self.name} stage"

    @property
    def reads_language_model(self) -> bool:
        return "lm_source" in self.hints

    def load_entry(self) -> Callable[..., Any]:
        """Import and return the function that `entry` names."""
        return pkgutil.resolve_name(self.entry)

    def build_arguments(self, get_output: Callable[[Stage], StageOutput]) -> dict[str, Any]:
        """Return the keyword arguments of `entry`. `get_output` provides each parent's output."""
        parents = {role: get_output(parent) for role, parent in self.parents.items()}
        return {**self.settings, **self.hints, **parents}


@dataclass(frozen=True, kw_only=True, eq=False)
class TrainingStage(Stage):
    """The last step of a run: `entry(context, [each run's arguments]) -> [RunOutput]`."""

    split: int | None
    """The seed of the run's split, or None for the dataset's predefined split."""
    shared_fit: str | None = None
    """Equal for runs that train the same weights and differ only in the graph they are tested on.

    Such runs count as one member of a pack. None if the run shares its training with no other.
    """


def create_data_stage(checksum: str) -> Stage:
    """Return the root stage: a prepared dataset, identified by the `checksum` of its content.

    Increment its version when splits or graph edits change, since every stage depends on them.
    """
    return Stage(name="data", entry="", version=1, settings={"checksum": checksum})


def list_ancestors(stages: Iterable[Stage]) -> list[Stage]:
    """Return every distinct stage that `stages` depend on, parents first."""
    stage_by_key: dict[str, Stage] = {}

    def visit_parents(stage: Stage) -> None:
        for parent in stage.parents.values():
            if parent.key not in stage_by_key:
                visit_parents(parent)
                stage_by_key[parent.key] = parent

    for stage in stages:
        visit_parents(stage)
    return list(stage_by_key.values())


@dataclass(frozen=True, eq=False)
class StageOutput:
    """The output of a stage. A process caches outputs, so never modify their arrays in place.

    A `StageOutput` hashes by identity, so `functools.lru_cache` can cache values derived from it.
    """

    arrays: Arrays
    metrics: Mapping[str, float] = field(default_factory=dict)
    weights: Arrays = field(default_factory=dict)
    """Stored separately and read lazily. Large weights are stored only with `keeps_weights`."""


@dataclass(frozen=True, kw_only=True)
class RunOutput:
    """The output of one run of a pack."""

    metrics: Mapping[str, float] = field(default_factory=dict)
    """NaN marks an undefined metric."""
    groups: Sequence[str] = ()
    """The names of the groups that metrics refer to by index."""
    curves: Mapping[str, Sequence[float]] = field(default_factory=dict)
    """One value per epoch."""
    notes: Mapping[str, str] = field(default_factory=dict)
    """Messages by name. Under a metric's name: why that metric is undefined or partial."""
    collapsed: bool = False
    error: str | None = None
    """Why this run failed, such as a loss that diverged. Other runs are unaffected."""


class StageContext:
    """The device, curves and checkpoints of a computation. This base class persists nothing.

    With several workers, `torch.distributed` is already initialized when a stage starts.
    Only the curves, checkpoints and output of rank 0 are saved.
    """

    is_last = True
    """Whether this is the last loop of the stage. Any other loop saves a final checkpoint."""

    def __init__(self, device: str = "cpu") -> None:
        self.device = device

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Add a point to the stage's live curves."""

    def create_part_context(self, part_index: int, *, is_last: bool) -> StageContext:
        """Return a context with a separate checkpoint, for one of several sequential loops.

        `number` must identify the same loop in every attempt. Parts can be nested.
        """
        return self

    def save_checkpoint(self, state: Arrays) -> None:
        """Save the `state` that is needed to resume after an interruption."""

    def load_checkpoint(self) -> Arrays | None:
        """Return the last saved state, or None."""
        return None


def compute_outputs(
    context: StageContext, pack: Sequence[Stage], get_output: Callable[[Stage], StageOutput]
) -> list[StageOutput | RunError]:
    """Call the entry of a pack of stages, or of one stage whose `pack` is None.

    A returned `RunError` fails one member. An exception that the entry raises propagates.
    """
    entry, get_output = pack[0].load_entry(), cache(get_output)
    arguments = [stage.build_arguments(get_output) for stage in pack]
    if pack[0].pack is None:
        (stage_arguments,) = arguments
        return [entry(context, **stage_arguments)]
    outputs = list(entry(context, arguments))
    if len(outputs) != len(pack):
        raise ValueError(f"{pack[0].entry} returned {len(outputs)} outputs for {len(pack)} stages.")
    return outputs


def compute_output(
    context: StageContext, stage: Stage, get_output: Callable[[Stage], StageOutput]
) -> StageOutput:
    """Compute one stage, packed or not, and raise its `RunError` if it returns one."""
    (output,) = compute_outputs(context, [stage], get_output)
    if isinstance(output, RunError):
        raise output
    return output
