"""Cluster integration tests on one Linux machine. They take minutes, so pytest does not run them.

python -m tests.cluster_integration bucket TOOLS_DIRECTORY
python -m tests.cluster_integration autoscaler
python -m tests.cluster_integration memory
python -m tests.cluster_integration faults [FAULT_COUNT [FIRST_SEED]]
"""

import shutil
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from tests.cluster_integration.faults import run_fault_campaign
from tests.cluster_integration.scenarios import (
    run_autoscaler_scenario,
    run_bucket_scenario,
    run_memory_scenario,
)
from tests.conftest import pytest_unconfigure

SCENARIOS = {
    "bucket": run_bucket_scenario,
    "autoscaler": run_autoscaler_scenario,
    "faults": run_fault_campaign,
    "memory": run_memory_scenario,
}

if __name__ == "__main__":
    scenario_name, *arguments = sys.argv[1:]
    directory = Path(tempfile.mkdtemp(prefix="cluster-"))
    directory.chmod(0o711)
    print(f"Logs are in {directory}, which is kept if a check fails.")
    with ExitStack() as stack:
        SCENARIOS[scenario_name](stack, directory, *arguments)
    shutil.rmtree(directory)
    pytest_unconfigure()
