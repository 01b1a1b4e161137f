"""German and Bail (Agarwal et al. 2021) and NBA (Dai and Wang 2021)."""

from ray_fair.data.dataset import Dataset
from ray_fair.data.tables.reader import PathsByName, read_tables
from ray_fair.data.tables.schema import DatasetSchema


def read_german(paths: PathsByName) -> Dataset:
    """Read German Credit, whose features include the sensitive column."""
    schema = DatasetSchema(
        nodes="german.csv",
        edges="german_edges.txt",
        id=False,
        label="GoodCustomer",
        sensitive="Gender",
        groups=["Male", "Female"],
        sensitive_is_feature=True,
        drop=["PurposeOfLoan", "OtherLoansAtStore"],
    )
    return read_tables(paths, schema)


def read_bail(paths: PathsByName, drop: list[str]) -> Dataset:
    """Read Bail without the columns `drop`. Its features include the sensitive column."""
    schema = DatasetSchema(
        nodes="bail.csv",
        edges="bail_edges.txt",
        id=False,
        label="RECID",
        sensitive="WHITE",
        sensitive_is_feature=True,
        drop=drop,
    )
    return read_tables(paths, schema)


def read_nba(paths: PathsByName) -> Dataset:
    """Read NBA, in which a SALARY of -1 marks an unlabelled player."""
    schema = DatasetSchema(
        nodes="nba.csv",
        edges="nba_relationship.txt",
        id="user_id",
        label="SALARY",
        unlabelled=["-1"],
        sensitive="country",
    )
    return read_tables(paths, schema)
