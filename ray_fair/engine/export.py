"""Write a recorded run's embeddings and tuned model in plain formats."""

import logging
from pathlib import Path

from ray_fair.core.errors import InputError
from ray_fair.core.paths import Paths
from ray_fair.core.stages import Stage, StageContext, StageOutput, compute_output
from ray_fair.engine.local import compute_stages_locally, create_local_worker
from ray_fair.pipelines.export import export_encoder
from ray_fair.pipelines.link_run import get_embeddings
from ray_fair.pipelines.transfer_plan import get_embeddings_stage
from ray_fair.spaces.plan import plan_grid
from ray_fair.spaces.space import create_single_run_space
from ray_fair.storage.dataset_cache import DatasetCache
from ray_fair.storage.store import Store
from ray_fair.tracking import records as tag
from ray_fair.tracking.client import Tracker

log = logging.getLogger("ray_fair")
_ROUNDING_TOLERANCE = 1e-3


def export_run(paths: Paths, run_id: str, output_directory: Path, device: str) -> None:
    """Write the embeddings and the fine-tuned model of the MLflow run `run_id`.

    Raises:
        InputError: If `output_directory` is not empty, or the run has no encoder or is outdated.
    """
    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        raise InputError(f"{output_directory} is not empty. Set --out to a new or empty directory.")
    record = Tracker(paths).read_record(run_id)
    if record.tags.get(tag.KIND) != "run" or "encoder" not in record.values:
        raise InputError(f"{run_id} is not a run with an encoder, so it has no embeddings.")
    values = {**record.values, **record.locations, "device": device}
    space = create_single_run_space(values, int(record.params["seed"]))
    store = Store(paths.store, paths.home)
    (run,) = plan_grid(space, DatasetCache(paths, store).prepare_dataset)
    if run.key != record.tags[tag.KEY]:
        raise InputError(f"The data, language model or method has changed since run {run_id}.")

    stage = run.training.parents.get("embeddings") or get_embeddings_stage(run.training)
    try:
        output_directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"--out {output_directory} cannot be created: {error.strerror}.") from None
    is_stored = store.has_stage(stage)
    is_complete = is_stored and (not stage.fine_tunes or store.has_weights(stage))
    required_stages = [] if is_complete else [*store.find_missing_stages([stage]), stage]
    worker = create_local_worker(store, space.resources, required_stages)
    compute_stages_locally(worker, required_stages[:-1])
    if is_complete:
        output = worker.load_output(stage)
    else:
        log.info(f"The {stage.name} stage is not completely stored. Recomputing it.")
        # The output is not stored: finished runs used the stored one, which may round differently.
        output = compute_output(StageContext(worker.device), stage, worker.load_output)
        if is_stored:
            _warn_if_different(output, worker.load_output(stage))

    def get_output(other: Stage) -> StageOutput:
        return output if other.key == stage.key else worker.load_output(other)

    export_encoder(stage, get_output, output_directory)


def _warn_if_different(recomputed: StageOutput, stored: StageOutput) -> None:
    difference = abs(get_embeddings(recomputed) - get_embeddings(stored)).max()
    if difference > _ROUNDING_TOLERANCE:
        log.warning(
            f"The exported model and embeddings are consistent, but differ from the run's by up "
            f"to {difference:.2g}. To reduce this, set --device to the run's device."
        )
