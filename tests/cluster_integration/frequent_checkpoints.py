"""The `ray-fair` command, with workers that checkpoint often and log each pack that resumes.

The packs of these tests take seconds, so at the default interval they would save no checkpoint.
"""

import json
import sys
from contextlib import contextmanager
from pathlib import Path

from ray_fair.engine.worker import Worker

RESUME_LOG_NAME = "resumed.jsonl"
"""A file in the store's parent directory, with a line for each pack that loaded a checkpoint."""


class CheckpointingWorker(Worker):
    @contextmanager
    def _open_context(self, pack, *arguments, **options):
        from ray_fair.training import checkpoints

        checkpoints._SECONDS_BETWEEN_SAVES = 0.2
        with super()._open_context(pack, *arguments, **options) as context:
            yield context
            if context._resumed_seconds:
                seeds = {stage.settings.get("seed") for stage in pack}
                line = json.dumps({"name": pack[0].name, "seed_count": len(seeds)})
                with Path(self.store.location).with_name(RESUME_LOG_NAME).open("a") as log:
                    log.write(f"{line}\n")


if __name__ == "__main__":
    from ray_fair.cli import main
    from ray_fair.engine import executor

    # Imported by name and not as `__main__`, so that workers can unpickle the class.
    from tests.cluster_integration import frequent_checkpoints

    executor.Worker = frequent_checkpoints.CheckpointingWorker
    sys.exit(main(sys.argv[1:]))
