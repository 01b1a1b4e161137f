"""Settings of small sweeps, and a `ray-fair sweep` subprocess."""

import time
from contextlib import suppress

import psutil
import yaml

from tests.cluster_integration import services
from tests.conftest import wait_until

NODE_SETTINGS = {
    "dataset": "synthetic_social",
    "dataset.nodes": 200,
    "model": "gcn",
    "model.epochs": 5,
}
NIFA_SETTINGS = {
    "attack": "nifa",
    "attack.rounds": 1,
    "attack.steps": 3,
    "attack.uncertainty_steps": 3,
}
TEXT_SETTINGS = {"dataset": "synthetic_text", "dataset.nodes": 100, "encoder.precision": "float32"}
FINE_TUNING_SETTINGS = {
    "encoder": "simteg",
    "encoder.epochs": 2,
    "encoder.batch_size": 64,
    "decoder": "head",
}
BUSY_WORKER_TITLES = ("ray::ResourceTrainable", "ray::RayTrainWorker", "ray::_compute_on_cpu")
SWEEP_TIMEOUT_SECONDS = 900


class SweepProcess:
    """Sweeps `space`, a dict of keys or a list of grids, until it ends or `stack` is closed."""

    def __init__(self, stack, directory, name, space, *options, program=("ray-fair",)):
        self.space_path = directory / f"{name}.yaml"
        self._log_path = directory / f"{name}-{time.time_ns()}.log"
        sections = {"grids": space} if isinstance(space, list) else {"space": space}
        if not self.space_path.exists():
            self.space_path.write_text(yaml.safe_dump({"space": {}, "seeds": 1, **sections}))
        command = [*program, "sweep", self.space_path, *options]
        self.process = stack.enter_context(services.start_logged_process(self._log_path, command))

    def wait_until(self, condition, interval_seconds=1):
        """Poll `condition`, and fail if the sweep exits before it is true."""

        def check_condition():
            time.sleep(interval_seconds)
            has_exited = self.process.poll() is not None
            value = condition()
            assert value or not has_exited, self._log_path.read_text()
            return value

        return wait_until(check_condition, SWEEP_TIMEOUT_SECONDS)

    def wait_for_exit(self, expected_status=0, on_poll=lambda: None):
        """Return the sweep's output, calling `on_poll` every second until it exits."""

        def has_exited():
            on_poll()
            return self.process.poll() is not None

        self.wait_until(has_exited)
        assert self.process.wait() == expected_status, self._log_path.read_text()
        return self._log_path.read_text()


def get_descendant_titles(process):
    """Return the command line of each descendant of `process`, by `psutil.Process`."""
    titles = {}
    for child in psutil.Process(process.pid).children(recursive=True):
        with suppress(psutil.Error):
            titles[child] = " ".join(child.cmdline())
    return titles
