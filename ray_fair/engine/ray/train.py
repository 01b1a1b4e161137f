"""Run fine-tuning stages as Ray Train jobs."""

import uuid
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ray_fair.core.stages import Stage
from ray_fair.engine.ray.allocation import Allocation
from ray_fair.engine.worker import Worker, format_error

# Train's controller notices the end of a job only when it polls, by default every 2 seconds.
_LAUNCHER_ENVIRONMENT = {"RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5"}


class WorkerLostError(Exception):
    """A Train worker died, so the stage can be retried from its checkpoint."""


class TrainLauncher:
    """The actor that calls `TorchTrainer.fit`.

    Train has no public way to cancel `fit`, and Ray exits the driver if it disconnects while a
    thread is inside that call. Killing this actor stops all its jobs, since it owns their actors.
    """

    def fine_tune(
        self, stage: Stage, worker: Worker, allocation: Allocation, storage_path: Path
    ) -> str | None:
        """Compute `stage`, starting from its checkpoint in the store if there is one.

        Args:
            stage: The fine-tuning stage.
            worker: Computes and stores `stage` on each rank.
            allocation: The number of ranks, and the resources of each.
            storage_path: A temporary directory on the driver's node, for Train's own files.

        Returns:
            The error message if the stage raised an exception, else None.

        Raises:
            WorkerLostError: If a worker died. Train's own retries would also repeat exceptions.
        """
        # These import torch, which the driver does not need.
        from ray.train import RunConfig, ScalingConfig, WorkerGroupError
        from ray.train.torch import TorchTrainer

        from ray_fair.engine.ray.process_group import NoRendezvousConfig

        trainer = TorchTrainer(
            _run_train_loop,
            train_loop_config={"worker": worker, "stage": stage},
            torch_config=NoRendezvousConfig(),
            scaling_config=ScalingConfig(
                num_workers=allocation.worker_count,
                use_gpu=bool(allocation.gpus),
                resources_per_worker={"CPU": allocation.cpu_count, "GPU": allocation.gpus},
                # mypy resolves ScalingConfig to the class of Train V1.
                label_selector=dict(allocation.label_selector) or None,  # type: ignore[call-arg]
            ),
            run_config=RunConfig(
                name=f"{stage.key}-{uuid.uuid4().hex[:8]}", storage_path=str(storage_path)
            ),
        )
        try:
            trainer.fit()
        except WorkerGroupError as error:
            causes = list(error.worker_failures.values())
            if not causes or any(map(_is_ray_error, causes)):
                raise WorkerLostError from None
            return format_error(causes[0])
        return None


def start_train_launcher(max_job_count: int) -> Any:
    """Start a `TrainLauncher` on this node for `max_job_count` jobs, and return its handle."""
    node_id = ray.get_runtime_context().get_node_id()
    options: dict[str, Any] = {
        "num_cpus": 0,
        "max_concurrency": max_job_count,
        "max_restarts": -1,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(node_id, soft=False),
        "runtime_env": {"env_vars": _LAUNCHER_ENVIRONMENT},
    }
    return ray.remote(TrainLauncher).options(**options).remote()


def _is_ray_error(error: Exception) -> bool:
    return type(error).__module__.startswith("ray.")


def _run_train_loop(config: dict[str, Any]) -> None:
    from ray_fair.engine.ray.process_group import init_process_group

    worker: Worker = config["worker"]
    worker.compute_stage(config["stage"], *init_process_group(worker.device))
