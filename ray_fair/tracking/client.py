"""The MLflow operations that ray_fair uses."""

import math
import sqlite3
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag, ViewType
from mlflow.exceptions import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from ray_fair.core.errors import InputError, RunError
from ray_fair.core.paths import Paths, redact_credentials
from ray_fair.core.results import Curves
from ray_fair.tracking import records as tag
from ray_fair.tracking import sqlite
from ray_fair.tracking.projects import check_active, create_not_recorded_error
from ray_fair.tracking.records import ExperimentInfo, MlflowRecord, decode_record, split_long_tags

_PAGE_SIZE = 1000
_MAX_PARAM_LENGTH = 6000
_MAX_RUN_NAME_LENGTH = 250
_MAX_REASON_LENGTH = 300
_DRIVER_PACKAGES = {"psycopg": "psycopg[binary]", "psycopg2": "psycopg2-binary"}
_DRIVER_PACKAGES |= {"MySQLdb": "mysqlclient"}
_MLFLOW_ERRORS = (MlflowException, SQLAlchemyError, sqlite3.Error, OSError)


class Tracker:
    """A connection to the tracking URI.

    Connecting and reading raise `InputError` if MLflow fails. Call the methods that write inside
    `translate_write_errors`.
    """

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        with self._translate_read_errors():
            try:
                if database_path := sqlite.get_database_path(paths.tracking_uri):
                    _initialize_database(paths.tracking_uri, database_path)
                # Concurrent migrations of one database corrupt it.
                with self.lock_experiments():
                    self._client = MlflowClient(paths.tracking_uri)
                    self._client.search_experiments(max_results=1)
                self._name_prefix = _get_experiment_prefix(paths.tracking_uri)
            except ModuleNotFoundError as error:
                package = _DRIVER_PACKAGES.get(str(error.name), error.name)
                raise InputError(
                    f"MLflow at {paths.redacted_tracking_uri} needs the module {error.name}. "
                    f"Install it with: pip install '{package}'"
                ) from None

    def is_available(self) -> bool:
        """Return whether MLflow responds to a query."""
        with suppress(*_MLFLOW_ERRORS):
            self._client.search_experiments(max_results=1)
            return True
        return False

    def lock_experiments(self) -> FileLock:
        """Return the reentrant lock that serializes the creation of experiments in this home."""
        return FileLock(self._paths.home / "mlflow.lock", is_singleton=True)

    def list_experiments(self) -> list[ExperimentInfo]:
        """Return all experiments, including deleted ones."""
        experiments, page_token = [], None
        with self._translate_read_errors():
            while True:
                page = self._client.search_experiments(ViewType.ALL, page_token=page_token)
                experiments += [e for e in page if e.name.startswith(self._name_prefix)]
                if not (page_token := page.token):
                    return [self._convert_experiment(experiment) for experiment in experiments]

    def get_experiment_ids(self) -> dict[str, str]:
        """Return the id of each active experiment, by name."""
        return {e.name: e.experiment_id for e in self.list_experiments() if not e.is_deleted}

    def get_experiment_id(self, name: str, *, create: bool = False) -> str:
        """Return the id of the experiment `name`. With `create`, create it if it is absent."""
        with self._translate_read_errors(), self.lock_experiments():
            experiments = self.list_experiments()
            for experiment in experiments:
                if experiment.name == name:
                    return check_active(experiment).experiment_id
            if not create:
                raise create_not_recorded_error(name, experiments)
            return self.create_experiment(name, {})

    def create_experiment(self, name: str, tags: Mapping[str, str]) -> str:
        """Create an experiment and return its id."""
        # For a database, MLflow's default artifact location is in the working directory.
        is_local = self._paths.tracking_uri.startswith("sqlite:")
        artifact_uri = (self._paths.home / "artifacts").as_uri() if is_local else None
        with self._translate_read_errors():
            full_name, all_tags = self._name_prefix + name, {**get_training_view_tags(), **tags}
            return str(self._client.create_experiment(full_name, artifact_uri, all_tags))

    def read_experiment_tags(self, experiment_id: str) -> dict[str, str]:
        return dict(self._client.get_experiment(experiment_id).tags)

    def set_experiment_tag(self, experiment_id: str, name: str, value: str) -> None:
        self._client.set_experiment_tag(experiment_id, name, value)

    def iterate_records(self, experiment_id: str) -> Iterator[MlflowRecord]:
        """Yield the records that ray_fair created in an experiment, oldest first."""
        page_token = None
        while True:
            page = self._client.search_runs(
                [experiment_id],
                max_results=_PAGE_SIZE,
                order_by=["start_time ASC"],
                page_token=page_token,
            )
            yield from (_convert_run(run) for run in page if tag.KIND in run.data.tags)
            if not (page_token := page.token):
                return

    def read_ended_records(self, experiment_id: str) -> list[MlflowRecord]:
        """Return the finished and failed records of an experiment, oldest first."""
        uri = self._paths.tracking_uri
        with self._translate_read_errors():
            if sqlite.get_database_path(uri):
                return sqlite.read_ended_records(uri, experiment_id)
            records = self.iterate_records(experiment_id)
            return [record for record in records if record.status in (tag.FINISHED, tag.FAILED)]

    def read_curve(self, record: MlflowRecord, name: str) -> list[float]:
        """Return the values of the curve `name`, ordered by step."""
        with self._translate_read_errors():
            points = self._client.get_metric_history(record.run_id, tag.CURVE + name)
        return [value for _, value in sorted({p.step: p.value for p in points}.items())]

    def read_record(self, run_id: str) -> MlflowRecord:
        """Return the record with the id `run_id`."""
        with self._translate_read_errors():
            return _convert_run(self._client.get_run(run_id))

    def create_record(
        self, experiment_id: str, name: str, tags: Mapping[str, str], start_time: float
    ) -> MlflowRecord:
        """Create a running record. `start_time` is in seconds since the epoch."""
        name = _escape_text(name)
        if len(name) > _MAX_RUN_NAME_LENGTH:
            # The end of a name has the configuration's key and the seed.
            half_length = _MAX_RUN_NAME_LENGTH // 2 - 1
            name = f"{name[:half_length]}…{name[-half_length:]}"
        all_tags = {tag.FORMAT: str(tag.FORMAT_VERSION), tag.NAME: name, **tags}
        return _convert_run(
            self._client.create_run(experiment_id, int(start_time * 1000), all_tags)
        )

    def update_record(
        self,
        record: MlflowRecord,
        *,
        params: Mapping[str, Any] | None = None,
        metrics: Mapping[str, float] | None = None,
        curves: Curves | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        """Write to MLflow and to `record`. Long tags are chunked, and long `params` truncated."""
        param_texts = {
            name: _escape_text(str(value))[:_MAX_PARAM_LENGTH]
            for name, value in (params or {}).items()
        }
        tag_texts = {name: _escape_text(value) for name, value in (tags or {}).items()}
        timestamp = int(time.time() * 1000)
        points = [Metric(name, value, timestamp, 0) for name, value in (metrics or {}).items()]
        # With a fixed timestamp, MLflow ignores a point that a resumed stage logs again.
        points += [
            Metric(tag.CURVE + name, value, record.start_time, step)
            for name, curve in (curves or {}).items()
            for step, value in curve
        ]
        self._client.log_batch(
            record.run_id,
            metrics=points,
            params=[Param(*item) for item in param_texts.items()],
            tags=[RunTag(*item) for item in split_long_tags(tag_texts).items()],
        )
        record.params |= param_texts
        record.tags |= tags or {}
        if metrics:
            record.metrics = _filter_metrics({**record.metrics, **metrics})

    def end_record(self, record: MlflowRecord, status: str, end_time: float) -> None:
        self._client.set_terminated(record.run_id, status, int(end_time * 1000))
        record.status = status

    def delete_record(self, record: MlflowRecord) -> None:
        self._client.delete_run(record.run_id)

    @contextmanager
    def translate_write_errors(self) -> Iterator[None]:
        """Convert an error of MLflow, its database or the disk to `RunError`."""
        try:
            yield
        except _MLFLOW_ERRORS as error:
            raise RunError(
                f"The results are stored, but MLflow at {self._paths.redacted_tracking_uri} did "
                f"not record them all: {self._describe_error(error)}\n"
                "Run the same command again to record them."
            ) from None

    @contextmanager
    def _translate_read_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (*_MLFLOW_ERRORS, ValueError) as error:
            reason = self._describe_error(error)
            raise InputError(
                f"MLflow at {self._paths.redacted_tracking_uri} failed: {reason}"
            ) from None

    def _describe_error(self, error: Exception) -> str:
        message = redact_credentials(str(error), [self._paths.tracking_uri])
        return message.strip().partition("\n")[0][:_MAX_REASON_LENGTH]

    def _convert_experiment(self, experiment: Any) -> ExperimentInfo:
        name = experiment.name.removeprefix(self._name_prefix)
        is_deleted = experiment.lifecycle_stage != "active"
        return ExperimentInfo(str(experiment.experiment_id), name, is_deleted, experiment.tags)


def get_training_view_tags() -> dict[str, str]:
    """Return the undocumented experiment tag that opens the UI at runs, and not at traces."""
    return {"mlflow.experimentKind": "custom_model_development"}


def _initialize_database(uri: str, path: Path) -> None:
    """Create MLflow's tables in a temporary file and rename it, unless `path` is initialized.

    MLflow's migrations are not atomic, and an interrupted one cannot be resumed.
    """
    if path.exists() and sqlite.is_initialized(uri):
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(f".{path.name}.lock")):
        if path.exists() and sqlite.is_initialized(uri):
            return
        # MLflow caches connections by URI, so each attempt needs a new file name.
        temporary_path = path.with_name(f"{path.name}.partial-{uuid.uuid4().hex}")
        try:
            MlflowClient(f"sqlite:///{quote(str(temporary_path))}").search_experiments()
            temporary_path.replace(path)
        finally:
            for other_path in path.parent.iterdir():
                if other_path.name.startswith(f"{path.name}.partial-"):
                    other_path.unlink()


def _get_experiment_prefix(uri: str) -> str:
    """Return the user's workspace directory on Databricks, where experiment names are paths."""
    if uri.partition(":")[0] != "databricks":
        return ""
    from databricks.sdk import WorkspaceClient

    profile = urlsplit(uri).netloc.partition(":")[0] or None
    return f"/Users/{WorkspaceClient(profile=profile).current_user.me().user_name}/"


def _convert_run(run: Any) -> MlflowRecord:
    info, data = run.info, run.data
    metrics = _filter_metrics(data.metrics)
    return decode_record(
        MlflowRecord(info.run_id, info.status, info.start_time, data.tags, data.params, metrics)
    )


def _filter_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    return {
        name: value
        for name, value in metrics.items()
        if not name.startswith(tag.CURVE) and not math.isnan(value)
    }


def _escape_text(text: str) -> str:
    """Escape the characters that databases reject: NUL, and the surrogates of non-UTF-8 paths."""
    return text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
