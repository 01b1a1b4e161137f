"""The command-line arguments of every command."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import Any

from ray_fair.core.errors import InputError
from ray_fair.core.paths import Paths

_PATH_FLAGS = {
    "--home": "directory for downloads and local state (RAY_FAIR_HOME; default: ~/.ray_fair)",
    "--store": "directory or bucket URI for stage outputs and results "
    "(RAY_FAIR_STORE; default: HOME/store)",
    "--data": "directory of existing datasets (RAY_FAIR_DATA)",
    "--tracking-uri": "MLflow tracking URI (MLFLOW_TRACKING_URI; default: HOME/mlflow.db)",
}
_SEEDS_HELP = "seeds to run, such as 3, 1-10 or 1,2,7-9"
_DRY_RUN_HELP = "print the remaining work and its estimated cost without running it"
_MAX_PORT = 65535


def build_parser() -> ArgumentParser:
    """Build the parser. Each command sets `handler` to the import path of its function."""
    parser = ArgumentParser(
        prog="ray-fair",
        description="Sweep, attack and reproduce graph-fairness studies.",
        epilog="Exit status: 0 if every run finished, 1 if any run failed, 2 for invalid input, "
        "130 if interrupted.",
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def add_command(name: str, handler: str, summary: str) -> ArgumentParser:
        command = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(handler=f"ray_fair.cli.{handler}")
        group = command.add_argument_group("directories and services")
        for flag, help_text in _PATH_FLAGS.items():
            group.add_argument(flag, help=help_text)
        return command

    sweep = add_command("sweep", "sweep:run_sweep_command", "run a search space, or resume it")
    _add_space_arguments(sweep)
    sweep.add_argument("--dry-run", action="store_true", help=_DRY_RUN_HELP)

    status = add_command("status", "status:print_status", "count the runs of a sweep by status")
    _add_space_arguments(status)

    run = add_command(
        "run", "run:run_configuration", "train one run without Ray and print its metrics as JSON"
    )
    _add_set_argument(run, "set a key; VALUE is parsed as YAML")
    run.add_argument("--seed", type=int, default=1, help="random seed (default: 1)")
    run.add_argument("--retrain", action="store_true", help="train even if the result is stored")

    results = add_command("results", "results:print_results", "print the recorded runs of a space")
    results.add_argument("space", help="name or YAML file of a space, or single_runs")
    results.add_argument(
        "--format",
        choices=["table", "csv", "json"],
        default="table",
        help="table: means over seeds (default); csv and json: one row per run",
    )
    results.add_argument("--replaced", action="store_true", help="include outdated runs")

    report = add_command(
        "report", "report:generate_report", "write tables, figures and claim verdicts"
    )
    report.add_argument(
        "spaces", nargs="*", metavar="SPACE", help="spaces to include (default: all with runs)"
    )
    report.add_argument(
        "--from", dest="file", action="append", help="read a file from --save instead of MLflow"
    )
    report.add_argument("--save", metavar="FILE", help="also save the results as a CSV file")
    report.add_argument("--ui", metavar="URL", help="URL of the MLflow UI to link to")

    reproduce = add_command(
        "reproduce", "reproduce:reproduce_paper", "run the spaces of a paper and write their report"
    )
    reproduce.add_argument("paper", choices=["nifa", "fairtag"], help="paper to reproduce")
    reproduce.add_argument("--profile", help="quick or cpu (default: the paper's settings)")
    _add_set_argument(reproduce, "override a key in every space")
    reproduce.add_argument("--seeds", help=_SEEDS_HELP)
    reproduce.add_argument("--dry-run", action="store_true", help=_DRY_RUN_HELP)
    for command in (report, reproduce):
        command.add_argument(
            "--out", default="report", metavar="DIR", help="output directory (default: report)"
        )

    listing = add_command("list", "listing:print_listing", "list spaces, datasets and methods")
    listing.add_argument(
        "kind", nargs="?", help="list one kind with its parameters, such as models, or keys"
    )

    data = add_command(
        "data",
        "data:print_dataset_summary",
        "download and validate a dataset, and print statistics",
    )
    data.add_argument("dataset", help="name or YAML file of a dataset")
    _add_set_argument(data, "set protocol or a dataset.* key")

    ui = add_command("ui", "ui:start_ui", "serve the MLflow UI on 127.0.0.1")
    ui.add_argument("--port", type=_parse_port, default=5000, help="TCP port (default: 5000)")

    cache = add_command(
        "cache", "cache:manage_cache", "list the store's size by stage, or delete a stage"
    )
    cache.add_argument(
        "action", nargs="?", choices=["list", "drop"], default="list", help="default: list"
    )
    cache.add_argument("stage", nargs="?", help="name or key prefix of the stage to delete")
    cache.add_argument("--dry-run", action="store_true", help="print what would be deleted")

    export = add_command(
        "export", "export:run_export", "write a run's embeddings and fine-tuned model"
    )
    export.add_argument("run_id", help="run id, from `ray-fair results SPACE --format csv`")
    export.add_argument("--out", required=True, metavar="DIR", help="new or empty directory")
    export.add_argument(
        "--device", default="auto", help="auto, cpu or cuda, to recompute weights not in the store"
    )
    return parser


def resolve_paths(arguments: Namespace) -> Paths:
    """Resolve the directories and the tracking URI from their flags, variables and defaults."""
    return Paths.resolve(arguments.home, arguments.store, arguments.data, arguments.tracking_uri)


def parse_overrides(arguments: Namespace) -> dict[str, Any]:
    """Return the values of the `--set KEY=VALUE` flags by key.

    Raises:
        InputError: If a flag has no value, or the value is not valid YAML.
    """
    from ray_fair.core.yaml_loader import parse_yaml

    overrides = {}
    for setting in arguments.set:
        key, separator, text = setting.partition("=")
        if not separator or not text.strip():
            raise InputError(f"--set {setting} must have the form KEY=VALUE.")
        overrides[key] = parse_yaml(text, f"--set {key}")
    return overrides


def _add_set_argument(command: ArgumentParser, help_text: str) -> None:
    command.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help=help_text)


def _add_space_arguments(command: ArgumentParser) -> None:
    command.add_argument("space", help="name of a built-in space, or path of a YAML file")
    command.add_argument("--profile", help="named set of overrides, such as quick or cpu")
    _add_set_argument(command, "override a key; VALUE is YAML, and a list sweeps over its items")
    command.add_argument("--seeds", help=_SEEDS_HELP)
    command.add_argument("--search", choices=["grid", "optuna"], help="search algorithm")
    command.add_argument(
        "--trials", type=int, help="number of Optuna trials per dataset, method and attack"
    )
    command.add_argument(
        "--objective",
        action="append",
        metavar="METRIC[:min|max]",
        help="validation metric that Optuna optimizes; repeat it for a Pareto front",
    )
    command.add_argument(
        "--prune",
        action="store_const",
        const=True,
        help="stop unpromising Optuna trials after their first seeds",
    )
    command.add_argument("--search-seed", type=int, help="random seed of Optuna's sampler")


def _parse_port(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_PORT):
        raise ArgumentTypeError(f"expected an integer from 1 to {_MAX_PORT}, got {text!r}")
    return int(text)
