import json
import random
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from ray_fair.core.errors import InputError
from ray_fair.core.yaml_loader import parse_yaml, read_yaml
from ray_fair.spaces.grid import iterate_points
from ray_fair.spaces.includes import list_shipped_spaces
from ray_fair.spaces.space import create_single_run_space, load_space
from ray_fair.spaces.values import Range, read_seeds
from tests.conftest import ROOT


def list_points(space):
    return [point for cell in space.cells for point in iterate_points(cell)]


def load_space_from_text(tmp_path, text, **options):
    (tmp_path / "space.yaml").write_bytes(text.encode())
    return load_space(str(tmp_path / "space.yaml"), **options)


@pytest.mark.parametrize("name", list_shipped_spaces())
def test_every_shipped_space_and_profile_is_valid(name):
    profiles = read_yaml(list_shipped_spaces()[name])["profiles"]
    assert {"quick", "cpu"} <= set(profiles)
    for profile in (None, *profiles):
        assert load_space(name, profile).cells
    quick_space = load_space(name, "quick")
    assert all(cell["dataset"][0].startswith("synthetic") for cell in quick_space.cells)


def test_fairvgnn_grid_matches_table_17():
    space = load_space("fairvgnn_grid", overrides={"dataset": "dblp"})
    assert (len(list_points(space)), space.seeds) == (48, tuple(range(1, 11)))


def test_included_keys_are_optional_and_overridden_by_local_keys(tmp_path):
    (tmp_path / "short.yaml").write_text("{model.epochs: 7, model.lr: 0.5, model.eps: 0.1}")
    text = "space: {Include: short.yaml, dataset: dblp, model: [gcn, fairvgnn], model.lr: 0.25}"
    actual = [
        (point["model.epochs"], point["model.lr"], point.get("model.eps"))
        for point in list_points(load_space_from_text(tmp_path, text))
    ]
    assert actual == [(7, 0.25, None), (7, 0.25, 0.1)]
    with pytest.raises(InputError, match="lm_cpu"):
        load_space_from_text(tmp_path, text.replace("short.yaml", "lm_cpus"))


def test_accepts_quoted_numbers_and_no_break_spaces(tmp_path):
    canonical = (
        "space:\n  dataset: dblp\n  model: gcn\n  model.lr: [0.004, 1e-2]\n  model.epochs: 7"
    )
    expected = list_points(load_space_from_text(tmp_path, canonical))
    quoted = canonical.replace("0.004", "'0.004'").replace("7", '"7"')
    for text in (quoted, canonical.replace(" ", "\xa0")):
        assert list_points(load_space_from_text(tmp_path, text)) == expected


def test_accepts_condition_on_dataset_overridden_by_profile(tmp_path):
    (tmp_path / "custom.yaml").touch()
    text = """space: {dataset: custom.yaml, model: gcn, model.epochs@custom: 3}
profiles: {quick: {dataset: synthetic_social}}"""
    (point,) = list_points(load_space_from_text(tmp_path, text, profile="quick"))
    assert "model.epochs" not in point


def test_parses_exponent_notation_in_lists_and_ranges(tmp_path):
    text = "space: {dataset: dblp, model: gcn, model.lr: [1e-6, 2e-2, 0.02], model.epochs: 1e2}"
    points = list_points(load_space_from_text(tmp_path, text))
    actual = [(point["model.lr"], point["model.epochs"]) for point in points]
    assert actual == [(1e-6, 100), (0.02, 100)]
    range_text = (
        "{search: optuna, space: {dataset: dblp, model: gcn, model.lr: {low: 1e-6, high: 2e-2}}}"
    )
    assert load_space_from_text(tmp_path, range_text).cells[0]["model.lr"] == Range(
        low=1e-6, high=0.02
    )


def test_floats_round_trip():
    rng = random.Random(0)
    for _ in range(300):
        number = rng.uniform(-9, 9) * 10 ** rng.randint(-12, 12)
        for text in (repr(number), f"{number:.0e}", f"{number:.3E}", f"{number:+.2f}"):
            assert parse_yaml(text, "test") == float(text)


def test_only_decimal_numbers_booleans_and_null_are_converted():
    strings = ["no", "1-10", "1:30", "2020-01-31", "2020_01", "0x1f", ".inf", "=", "tRue"]
    text = f"[010, True, ~, {', '.join(strings)}]"
    assert parse_yaml(text, "test") == [10, True, None, *strings]


def test_parses_merge_keys_utf_16_and_surrogate_pairs():
    assert parse_yaml("[&a {x: 1, y: 2}, {<<: *a, y: 3}]", "test")[1] == {"x": 1, "y": 3}
    assert parse_yaml("name: é".encode("utf-16"), "test") == {"name": "é"}
    assert parse_yaml(json.dumps("😀"), "test") == "😀"


def test_random_text_parses_or_raises_input_error():
    rng = random.Random(0)
    tokens = [*"[]{}:,-?&*!|>'\"#%\n\t a1", ": ", "<<", "!!int ", "!!bool ", "&a ", "*a", "\\ud83d"]
    parsed_count = 0
    for _ in range(1000):
        with suppress(InputError):
            parse_yaml("".join(rng.choices(tokens, k=rng.randrange(10))), "test")
            parsed_count += 1
    assert 0 < parsed_count < 1000


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.lr": "quick"}, "model.lr: 'quick' is not valid"),
        ({"model.lr": [0.1, 0.2, -1]}, "model.lr: -1 is not valid"),
        ({"model.epochs": True}, "model.epochs: True is not valid"),
        ({"model.epochs": 2.5}, "model.epochs: 2.5 is not valid"),
        ({"model.epoch": 3}, "Did you mean model.epochs?"),
        ({"model.epoch?": 3}, "Did you mean model.epochs?"),
        ({"modle": "gcn"}, "Did you mean model?"),
        ({"model": "fairvgn"}, "Did you mean fairvgnn?"),
        ({"dataset": "dlbp"}, "Did you mean dblp?"),
        ({"model.eps": 1}, "model.eps is not a parameter of gcn"),
        ({"model": ["fairvgnn", "gcn"], "model.eps": 1}, "model.eps is not a parameter of gcn"),
        ({"attack": "none", "attack.beta": 1}, "attack.beta is not a parameter of none"),
        ({"model.lr@fairvgn": 1}, "Did you mean fairvgnn?"),
        ({"model.lr@gcn": 1, "model.lr@strict": 2}, "Both"),
        ({"model.lr": []}, "empty list"),
        ({"model.lr": [[1]]}, "is not a number"),
        ({"model": {"lr": 1}}, "as model.lr"),
        ({"model.lr": {"low": 0.1, "high": 1}}, "--search optuna"),
        ({"model.lr": {"low": 1, "high": 0.1}}, "low must be below high"),
        ({"model.lr": {"low": 0, "high": 1, "log": True}}, "positive low"),
        ({"protocol": "loose"}, "protocol: 'loose' is not valid"),
        ({"device": ["cpu", "cuda"]}, "one value for the whole sweep"),
        ({"device": "cpu", "resources.gpus": 1}, "contradicts"),
        ({"decoder": "gcn"}, "not both"),
        ({"seed": 3}, "--seeds"),
    ],
)
def test_rejects_invalid_key_or_value(write_space, keys, message):
    with pytest.raises(InputError) as error:
        load_space(write_space(keys))
    assert message in str(error.value)


ALIAS_TEMPLATE = "\na{0}: &a{0} {{<<: [*a{1}, *a{1}]}}"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not a space"),
        ("spaec: {}", "Did you mean space?"),
        ("space: {model: gcn}", "Set dataset"),
        ("space:\n  model: gcn\n  model: fairvgnn", "line 3: model is given twice"),
        ("space:\n\tmodel: gcn", "line 2"),
        ("space: {<<: {dataset: dblp}, model: gcn, model: mlp}", "model is given twice"),
        ("space:\n\tmodel: gcn", "Indent with spaces"),
        ("space: !!python/object/apply:os.getcwd []", "constructor"),
        ("space: " + "[" * 5000, "line 1: it is nested more than 20 deep"),
        ("space: &a [*a]", "aliases"),
        ("a0: &a0 {x: 1}" + "".join(ALIAS_TEMPLATE.format(n + 1, n) for n in range(40)), "aliases"),
        ("{objectives: test_accuracy, space: {dataset: dblp, model: gcn}}", "val_accuracy?"),
    ],
    ids=range(12),
)
def test_rejects_invalid_file(tmp_path, text, message):
    with pytest.raises(InputError) as error:
        load_space_from_text(tmp_path, text)
    assert message in str(error.value)


def test_accepts_bom_crlf_and_any_letter_case(tmp_path):
    canonical = load_space_from_text(
        tmp_path, "space:\n  dataset: dblp\n  model: gcn\n  attack: [none, nifa]\n"
    )
    windows_text = (
        "\ufeffSpace:\r\n\r\n  Dataset: DBLP \r\n  model: GCN\r\n  attack: [None, NIFA]\r\n"
    )
    assert load_space_from_text(tmp_path, windows_text).cells == canonical.cells


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"attack": ["none", "nifa"]}, [7, 5]),
        ({"attack": "nifa", "defense": ["none", "masking"]}, [7, 5]),
        ({"attack": "nifa"}, [7]),
    ],
)
def test_condition_none_refers_to_the_key_that_lists_none(write_space, keys, expected):
    space = load_space(write_space(keys | {"model.epochs@none": 7}))
    assert [point["model.epochs"] for point in list_points(space)] == expected


@pytest.mark.parametrize("keys", [{"dataset@gcn": "nba"}, {"attack": "nifa", "model@nifa": "mlp"}])
def test_rejects_choice_conditioned_on_a_later_choice(write_space, keys):
    with pytest.raises(InputError, match="can depend only on the keys before it"):
        load_space(write_space(keys))


def test_conditions_select_values_by_method_and_dataset(write_space):
    keys = {
        "dataset": ["dblp", "nba"],
        "model": ["gcn", "fairvgnn"],
        "model.epochs@nba": 7,
        "model.epochs@nba@gcn": 9,
        "model.eps?": [0.1, 1],
        "attack@gcn@dblp": ["none", "nifa"],
        "attack.beta@gcn@dblp": 2,
    }
    columns = ("dataset", "model", "model.epochs", "model.eps", "attack", "attack.beta")
    assert [
        tuple(map(point.get, columns)) for point in list_points(load_space(write_space(keys)))
    ] == [
        ("dblp", "gcn", 5, None, "none", None),
        ("dblp", "gcn", 5, None, "nifa", 2),
        ("dblp", "fairvgnn", 5, 0.1, "none", None),
        ("dblp", "fairvgnn", 5, 1, "none", None),
        ("nba", "gcn", 9, None, "none", None),
        ("nba", "fairvgnn", 7, 0.1, "none", None),
        ("nba", "fairvgnn", 7, 1, "none", None),
    ]


def test_overrides_take_precedence_over_profile_and_grids(write_space):
    path = write_space(
        {"model.lr@gcn": 0.5, "model.eps?": 0.1},
        grids=[{"model.epochs": 6}, {"model": "fairvgnn"}],
        profiles={"short": {"model.epochs": 2, "model.lr": 0.2, "seeds": "3-4"}},
    )

    def load_values(*arguments):
        space = load_space(path, *arguments)
        keys = ("model.epochs", "model.lr", "model.eps")
        return space.seeds, [tuple(map(point.get, keys)) for point in list_points(space)]

    assert load_values() == ((1,), [(6, 0.5, None), (5, None, 0.1)])
    assert load_values("short") == ((3, 4), [(2, 0.2, None), (2, 0.2, 0.1)])
    overrides = {"model.lr": 0.3, "model.eps": 1}
    assert load_values("short", overrides, {"seeds": "9"}) == ((9,), [(2, 0.3, None), (2, 0.3, 1)])
    with pytest.raises(InputError, match="Did you mean short"):
        load_space(path, "shrot")
    with pytest.raises(InputError, match="applies to no configuration"):
        load_space(path, overrides={"model.lr@nba": 1})


@pytest.mark.parametrize(
    ("method", "key", "values", "enabling_key", "disabled_value", "enabled_value"),
    [
        ({"decoder": "gcn"}, "decoder.delta", [0.16, 0.3], "decoder.edges", "all", "fairdrop"),
        ({"decoder": "gfame"}, "decoder.delta", [0.16, 0], "decoder.edges", "dropedge", "fairdrop"),
        ({"decoder": "gat"}, "decoder.edge_dropout", [0.5, 0], "decoder.edges", "all", "dropedge"),
        ({"model": "appnp"}, "model.hidden", [128, 16], "model.layers", 1, 2),
        ({"model": "gcn"}, "model.hidden", [128, 16], "model.layers", 1, 2),
        ({"model": "mlp"}, "model.dropout", [0.2, 0.5], "model.layers", 1, 2),
    ],
)
def test_rejects_parameter_without_effect(
    tmp_path, method, key, values, enabling_key, disabled_value, enabled_value
):
    def count_points(keys):
        space = {"dataset": "synthetic_text", **method, **keys}
        return len(list_points(load_space_from_text(tmp_path, json.dumps({"space": space}))))

    default, non_default = values
    for value in (non_default, values):
        with pytest.raises(
            InputError, match=f"{key} has no effect.*{enabling_key}={enabled_value}"
        ):
            count_points({key: value, enabling_key: disabled_value})
    assert count_points({key: default, enabling_key: disabled_value}) == 1
    assert count_points({f"{key}?": non_default, enabling_key: disabled_value}) == 1
    assert count_points({key: non_default, enabling_key: [disabled_value, enabled_value]}) == 2


def test_paths_resolve_against_the_file_or_working_directory(tmp_path, write_space, monkeypatch):
    for directory in (tmp_path, tmp_path / "work"):
        directory.mkdir(exist_ok=True)
        (directory / "graph.yaml").touch()
    monkeypatch.chdir(tmp_path / "work")
    path = write_space({"dataset": "graph.yaml"})
    assert load_space(path).cells[0]["dataset"] == (str(tmp_path / "graph.yaml"),)
    overridden = load_space(path, overrides={"dataset": "graph.yaml"})
    assert overridden.cells[0]["dataset"] == (str(tmp_path / "work/graph.yaml"),)


def test_seed_ranges_round_trip():
    rng = random.Random(1)
    for _ in range(100):
        spans = [sorted(rng.choices(range(40), k=2)) for _ in range(rng.randint(1, 4))]
        parts = [f"{first}-{last}" if first < last else first for first, last in spans]
        expected = tuple(sorted({s for first, last in spans for s in range(first, last + 1)}))
        assert read_seeds(parts) == read_seeds(", ".join(map(str, parts))) == expected


@pytest.mark.parametrize("seeds", ["", "5-1", "-1", "a", 1.5, [], "1-999999999", True])
def test_rejects_invalid_seeds(seeds):
    with pytest.raises(InputError, match="seeds"):
        read_seeds(seeds)


def test_rejects_oversized_grid_without_expanding_it(write_space):
    axes = {f"model.{name}": list(range(1, 200)) for name in ("epochs", "lr", "patience", "layers")}
    axes["model.layers"] = [2, 3]
    with pytest.raises(InputError, match="15,761,198 runs"):
        load_space(write_space(axes))


def test_single_run_rejects_lists():
    with pytest.raises(InputError, match="one value"):
        create_single_run_space({"dataset": "dblp", "model": ["gcn", "fairvgnn"]}, 1)


def test_listing_and_validation_do_not_import_large_libraries():
    script = """
import sys
from ray_fair.cli import main
from ray_fair.spaces.includes import list_shipped_spaces
from ray_fair.spaces.space import load_space
main(["list"])
[load_space(name) for name in list_shipped_spaces()]
assert main(["sweep", "fairvgnn_grid", "--set", "model.epz=1"]) == 2
large_modules = {"torch", "ray", "mlflow", "optuna", "pandas", "transformers"} & set(sys.modules)
assert not large_modules, large_modules
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True).returncode == 0


def test_documented_examples_have_expected_point_counts(tmp_path):
    page = (ROOT / "docs" / "spaces.md").read_text()
    point_counts = []
    for text in re.findall(r"```yaml\n(.*?)```", page, re.DOTALL):
        if "space:" in text:
            point_counts.append(len(list_points(load_space_from_text(tmp_path, text))))
        else:
            (tmp_path / "short.yaml").write_text(text)
    assert point_counts == [8, 3, 4, 2, 3]
