"""Read-only SQL access to MLflow's SQLite tables.

MLflow takes seconds to import, and its client builds two objects for every metric, parameter and
tag, which takes minutes for a large sweep. The table schema is not a public API of MLflow: all SQL
is in `_query_tables`, and the tests compare its results with those of the client.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from sqlalchemy import NullPool, create_engine, inspect, make_url, text
from sqlalchemy.exc import SQLAlchemyError

from ray_fair.core.errors import InputError
from ray_fair.core.paths import redact_uri
from ray_fair.tracking.records import (
    CURVE,
    FAILED,
    FINISHED,
    KIND,
    ExperimentInfo,
    MlflowRecord,
    decode_record,
)

_BUSY_TIMEOUT_SECONDS = 60


def get_database_path(uri: str) -> Path | None:
    """Return the file that `uri` names, or None if `uri` is not that of a SQLite file."""
    if not uri.startswith("sqlite:///"):
        return None
    database = make_url(uri).database or ":memory:"
    return None if database.startswith((":memory:", "file:")) else Path(database).resolve()


def read_experiments(uri: str) -> list[ExperimentInfo]:
    """Return all experiments, or none unless `uri` is a readable SQLite database of MLflow."""
    path = get_database_path(uri)
    with suppress(InputError):
        if path and path.is_file():
            experiments = {
                row_id: ExperimentInfo(str(row_id), name, lifecycle_stage != "active", {})
                for row_id, name, lifecycle_stage in _query_tables(uri, "experiments")
            }
            for row_id, name, value in _query_tables(uri, "experiment_tags"):
                if row_id in experiments:
                    experiments[row_id].tags[name] = value
            return list(experiments.values())
    return []


def read_ended_records(uri: str, experiment_id: str) -> list[MlflowRecord]:
    """Return the finished and failed records of an experiment, oldest first."""
    # A record is ended after its last write, so the later queries find all of its rows.
    records = {
        run_id: MlflowRecord(run_id, status, start_time, {}, {}, {})
        for run_id, status, start_time in _query_tables(uri, "runs", experiment_id)
    }
    for field in ("tags", "params", "metrics"):
        mappings = {run_id: getattr(record, field) for run_id, record in records.items()}
        for run_id, name, value in _query_tables(uri, field, experiment_id):
            if run_id in mappings and value is not None:
                mappings[run_id][name] = value
    return [decode_record(record) for record in records.values() if KIND in record.tags]


def is_initialized(uri: str) -> bool:
    """Return whether the database has any row other than those that migrations insert.

    MLflow inserts its default experiment after the last migration, so a database without such a row
    is new or was interrupted during its creation.
    """
    return bool(_query_tables(uri, "any_row"))


def _query_tables(uri: str, query_name: str, experiment_id: str = "0") -> Sequence[Any]:
    condition = "experiment_id = :experiment_id AND lifecycle_stage = 'active'"
    select_items = (
        f"SELECT run_uuid, key, value FROM {{}} JOIN runs USING (run_uuid) WHERE {condition}"
    )
    queries = {
        "experiments": "SELECT experiment_id, name, lifecycle_stage FROM experiments",
        "experiment_tags": "SELECT experiment_id, key, value FROM experiment_tags",
        "runs": f"SELECT run_uuid, status, start_time FROM runs WHERE {condition} "
        f"AND status IN ('{FINISHED}', '{FAILED}') ORDER BY start_time, run_uuid",
        "tags": select_items.format("tags"),
        "params": select_items.format("params"),
        "metrics": select_items.format("latest_metrics")
        + f" AND NOT is_nan AND key NOT LIKE '{CURVE}%'",
    }
    engine = create_engine(uri, poolclass=NullPool, connect_args={"timeout": _BUSY_TIMEOUT_SECONDS})
    try:
        with engine.connect() as connection:
            if query_name in queries:
                parameters = {"experiment_id": int(experiment_id)}
                return connection.execute(text(queries[query_name]), parameters).all()
            quote = engine.dialect.identifier_preparer.quote
            tables = set(inspect(connection).get_table_names()) - {"alembic_version", "workspaces"}
            for table in sorted(tables, key=lambda name: name != "experiments"):
                if rows := connection.exec_driver_sql(
                    f"SELECT 1 FROM {quote(table)} LIMIT 1"
                ).all():
                    return rows
            return []
    except SQLAlchemyError as error:
        reason = str(error).splitlines()[0]
        raise InputError(
            f"The MLflow database {redact_uri(uri)} cannot be read: {reason}. If it is damaged, "
            "move it away and sweep again: finished runs are recorded again from the store."
        ) from None
