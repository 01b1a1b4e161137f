"""The measured and the estimated time of every stage of a single run, for fitting the cost models.

Times are seconds on one thread, extrapolated from shortened runs. Models that stop early are timed
for their `likely_steps`.
"""

from benchmarks.cases import CASES, DECODER_CASES, list_workloads
from benchmarks.graphs import load_graph
from benchmarks.options import create_parser
from benchmarks.sweep_timing import SweepTimer, create_runner
from ray_fair.node.defenses.catalog import DEFENSES

ALL_CASES = CASES | {name: {"defense": name} for name, method in DEFENSES.items() if method.plan}
BUDGET_SECONDS = 4


def main(argv=None):
    parser = create_parser(__doc__)
    parser.add_argument("--datasets", nargs="+", default=["nba", "bail", "dense", "wide"])
    parser.add_argument("--link-datasets", nargs="+", default=["citeseer", "dense", "wide"])
    parser.add_argument("--methods", nargs="+", choices=ALL_CASES, default=list(ALL_CASES))
    arguments = parser.parse_args(argv)
    print(f"{__doc__}\n| method | stage | dataset | measured | estimated |\n{'| --- ' * 5}|")
    for name in dict.fromkeys([*arguments.datasets, *arguments.link_datasets]):
        dataset = load_graph(name)
        for method in arguments.methods:
            is_decoder, values = method in DECODER_CASES, ALL_CASES[method]
            if name in (arguments.link_datasets if is_decoder else arguments.datasets):
                runner = create_runner(dataset, name, values, arguments.device)
                for workload in list_workloads(runner, values):
                    timer = SweepTimer(runner, workload, seed_count=1)
                    timing = timer.measure(BUDGET_SECONDS, allow_early_stopping=False)
                    ((stage,),) = timer.plan_packs({})
                    duration_cells = f"{timing.seconds_per_run:.3g} | {stage.cost.seconds:.3g}"
                    print(f"| {method} | {stage.name} | {name} | {duration_cells} |", flush=True)


if __name__ == "__main__":
    main()
