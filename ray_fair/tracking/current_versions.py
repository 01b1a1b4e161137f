"""Read the current versions of the components that earlier commands recorded."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial

from ray_fair.core.errors import InputError
from ray_fair.core.paths import get_file_path
from ray_fair.plugins.dependencies import has_code_version
from ray_fair.plugins.inputs import compute_checksum
from ray_fair.spaces.keys import CATALOGS, get_dataset_choice
from ray_fair.spaces.plan import PrepareDataset
from ray_fair.tracking import records as tag
from ray_fair.tracking.records import MlflowRecord
from ray_fair.tracking.versions import METHOD_KEYS, get_dataset_component, get_versions

_UNRECORDED_VERSION = "unrecorded"


def read_current_versions(
    runs: Iterable[MlflowRecord],
    skipped_components: set[str],
    prepare_dataset: PrepareDataset | None,
) -> dict[str, str]:
    """Return the version of each component of `runs` that this machine can determine.

    Args:
        runs: Records of the kind `run`.
        skipped_components: Components whose version is already known.
        prepare_dataset: Returns a dataset's checksum. If None, dataset files are skipped.
    """
    tag_names = (tag.SLOT, tag.CHOICE_VERSIONS, tag.INPUT_VERSIONS)
    distinct_runs = {tuple(map(run.tags.get, tag_names)): run for run in runs}.values()
    recorded_versions: dict[str, set[str]] = defaultdict(set)
    readers: dict[str, Callable[[], str]] = {}
    for run in distinct_runs:
        for component, version in get_versions(run).items():
            recorded_versions[component].add(version)
        readers.update(_list_readers(run, recorded_versions, prepare_dataset))
    versions = {}
    for component in readers.keys() - skipped_components:
        with suppress(InputError, OSError):
            versions[component] = readers[component]()
    return versions


def _list_readers(
    run: MlflowRecord,
    recorded_versions: Mapping[str, set[str]],
    prepare_dataset: PrepareDataset | None,
) -> Iterator[tuple[str, Callable[[], str]]]:
    """Yield components of `run`, each with a function that returns its current version."""
    values, locations = run.values, run.locations
    if prepare_dataset and _is_local_file(values["dataset"]):
        yield get_dataset_component(values), lambda: prepare_dataset(get_dataset_choice(values))[0]
    for key in values.keys() & METHOD_KEYS:
        location = locations.get(key, values[key])
        component = f"{key}={location}"
        if method := CATALOGS[key].get(location):
            yield component, partial(str, method.version)
        elif _is_local_file(location):
            yield component, partial(_find_code_version, location, recorded_versions[component])
    # A missing input is a change only on the machine that has the method's file.
    if any(map(_is_local_file, locations.values())):
        for name in run.parse_tag(tag.INPUT_VERSIONS, {}):
            if get_file_path(name):
                yield f"input={name}", partial(compute_checksum, name)


def _find_code_version(location: str, versions: Iterable[str]) -> str:
    return next(filter(partial(has_code_version, location), versions), _UNRECORDED_VERSION)


def _is_local_file(value: object) -> bool:
    path = get_file_path(value)
    return path is not None and path.is_file()
