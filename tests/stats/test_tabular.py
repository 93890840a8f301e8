import json
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

from fairdraw import stats
from fairdraw.errors import UserError
from fairdraw.files.table_writer import write_table
from fairdraw.stats import tabular
from fairdraw.stats.tabular import reading


@pytest.fixture(scope="module")
def full():
    rng, size = np.random.default_rng(0), 3000
    age, shop = rng.integers(20, 70, size), rng.choice(["east", "north", "west"], size)
    score = age / 10 + (shop == "west") + rng.standard_normal(size)
    label = (score > 4.5).astype(int)
    return pl.DataFrame({
        "id": np.arange(size), "age": age, "shop": shop, "label": label, "score": score.round(3),
        "prediction": np.clip(0.6 * label + rng.normal(0.2, 0.2, size), 0, 1).round(3),
        "guess": (score + rng.normal(0, 0.5, size)).round(3),
    })  # fmt: skip


@pytest.fixture(scope="module")
def table(full):
    return full.with_columns(pl.when(pl.col("id") % 20 == 0).then(pl.col("label", "score")))


def arrays(table, label="label", prediction="prediction"):
    known = table[label].is_not_null()
    return table[label].filter(known), *(table[prediction].filter(x) for x in (known, ~known))


def figures(result):
    result = result.corrected if isinstance(result, tabular.Answer) else result
    return pytest.approx([result.estimate, result.lower, result.upper, result.unlabelled])


def same(first, second):
    return figures(first).expected == figures(second)


def run(*arguments, status=0):
    command = [sys.executable, "-X", "importtime", "-m", "fairdraw", *map(str, arguments)]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert finished.returncode == status, finished.stderr[-2000:]
    assert "torch" not in finished.stderr
    return finished


@pytest.mark.parametrize("suffix", ["csv", "tsv", "jsonl", "parquet", "xlsx"])
def test_every_format_gives_the_arrays_answer(table, tmp_path, suffix):
    write_table(path := tmp_path / f"table.{suffix}", table)
    assert same(tabular.estimate(path)[0], stats.mean(*arrays(table)))


def test_frames_are_tables_too(table):
    for frame in (table, table.lazy(), pd.DataFrame(table.to_dict(as_series=False))):
        assert same(tabular.estimate(frame)[0], stats.mean(*arrays(table)))


def test_a_spreadsheets_csv_gives_the_same(table, tmp_path):
    words = {None: "NA", 1: "Pass ", 0: "FAIL"}
    rows = [f"{words[y]};{f}".replace(".", ",") for y, f in table["label", "prediction"].rows()]
    total = f";{table['prediction'].sum():.3f}".replace(".", ",")
    lines = ["\ufeffSurvey 2026;", "", "LABEL;Prediction", *rows[:9], ";", *rows[9:], total]
    (path := tmp_path / "saved.csv").write_text("\r\n".join(lines), "utf-8")
    (found,) = tabular.estimate(path)
    assert found.target == "share of Pass"
    assert same(found, stats.mean(*arrays(table)))


def test_the_three_answers_and_what_predictions_were_worth(table):
    (found,) = tabular.estimate(table)
    assert found.labels_only.estimate == pytest.approx(table["label"].mean())
    assert found.predictions_only.estimate == pytest.approx(table["prediction"].mean())
    assert found.predictions_only.se == pytest.approx(
        table["prediction"].std() / 3000**0.5, rel=1e-3
    )
    assert (found.worth > 2 * 150, found.note) == (True, None)
    assert "explain only" in tabular.estimate(table, prediction="id")[0].note
    assert "Every row has a label" in tabular.estimate(table.drop_nulls())[0].note


def test_groups_and_their_differences(table):
    mixed = table.with_columns(
        shop=pl.when(id=7).then(pl.col("shop").str.to_uppercase()).otherwise("shop")
    )
    found = {each.group: each for each in tabular.estimate(mixed, by="shop")}
    east, west = (stats.mean(*arrays(table.filter(shop=name))) for name in ("east", "west"))
    assert len(found) == 6
    assert same(found["east"], east)
    assert same(found["west − east"], west.minus(east))
    assert found["west − east"].p_value == pytest.approx(west.minus(east).p_value())


def test_a_formula_a_quantile_and_a_pair(table):
    known, columns = (
        table["score"].is_not_null().to_numpy(),
        {"label": "score", "prediction": "guess"},
    )
    x = table.select(1, "age", a=pl.col("shop") == "north", b=pl.col("shop") == "west").to_numpy()
    y, f, others = arrays(table, **columns)
    renamed = table.rename({"age": "shop-age"})
    found = tabular.estimate(renamed, formula="score ~ Shop-Age + shop", prediction="guess")
    assert [each.target for each in found] == [
        "Intercept",
        "Shop-Age",
        "shop[T.north]",
        "shop[T.west]",
    ]
    assert all(map(same, found, stats.regression(x[known], y, f, x[~known], others)))
    assert same(
        tabular.estimate(table, quantile=0.9, **columns)[0], stats.quantile(y, f, others, 0.9)
    )
    pair = tabular.estimate(table, versus=("score", "guess"))[-1]
    assert same(pair, stats.paired(arrays(table), (y, f, others)))


def test_designs_reach_the_estimate(table):
    known = table["label"].is_not_null()
    for option, name, column in [
        ("weight", "weights", "age"),
        ("strata", "strata", "shop"),
        ("cluster", "clusters", "age"),
    ]:
        sides = {
            name: table[column].filter(known),
            f"unlabelled_{name}": table[column].filter(~known),
        }
        assert same(
            tabular.estimate(table, **{option: column})[0], stats.mean(*arrays(table), **sides)
        )


def test_cross_fitting_trains_a_predictor(table, full):
    (found,) = tabular.estimate(table.drop("prediction"), label="score", cross_fit="age + shop")
    assert found.corrected.lower < full["score"].mean() < found.corrected.upper
    assert found.worth > 2 * 150


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"by": "shop"},
        {"strata": "shop", "target": "rows"},
        {"label": "score", "prediction": "guess", "strata": "shop"},
    ],
)
def test_a_summarised_table_gives_the_same(table, monkeypatch, options):
    whole = tabular.estimate(table, **options)
    monkeypatch.setattr(reading, "_SUMMARISED_FROM", 10)
    assert len(reading.read(table, None, tabular.Question(**options)).frame) < 200
    assert all(map(same, tabular.estimate(table, **options), whole))


def test_rows_in_both_tables_count_once(table):
    wanted, known = stats.mean(*arrays(table)), table.drop_nulls()
    for first, second in [
        (known, table.drop("label")),
        (known.select("id", "label"), table.drop("label")),
        (known.with_columns(id=pl.int_range(150)), table.filter(pl.col("label").is_null())),
    ]:
        assert same(tabular.estimate(first, second)[0], wanted)
    doubled = pl.concat([table, known.with_columns(label=None)], how="vertical_relaxed")
    assert same(tabular.estimate(doubled, id="id")[0], wanted)


def test_class_shares_from_names_and_from_columns(table):
    rows = table.select(
        label=pl.when(pl.col("label").is_not_null()).then("shop"),
        prediction=pl.when(pl.col("age") > 25)
        .then(pl.col("shop").str.to_uppercase())
        .otherwise(pl.lit("east")),
    )
    columns = {
        f"p_{x}": pl.col("prediction").str.to_lowercase().eq(x).cast(float)
        for x in ("west", "east", "north")
    }
    wanted = list(stats.shares(*arrays(rows)).values())
    for found in (
        tabular.estimate(rows),
        tabular.estimate(rows.with_columns(**columns), prediction="p_*"),
    ):
        assert [each.target for each in found] == [
            "share of east",
            "share of north",
            "share of west",
        ]
        assert all(map(same, found, wanted))


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("", "data row 4 of .* 'prediction' has no"),
        ("inf", "data row 4"),
        ("high", "row 4 of column 'prediction' is 'high'"),
    ],
)
def test_a_bad_prediction_is_named(tmp_path, cell, cause):
    (path := tmp_path / "t.csv").write_text(
        f"id,label,prediction\n1,1,.9\n2,0,.2\n3,1,.7\n4,,{cell}\n5,,.4\n"
    )
    with pytest.raises(UserError, match=cause):
        tabular.estimate(path)
    if not cell:
        assert tabular.estimate(path, fill_missing=True)[0].corrected.unlabelled == 2


def label_in(path, full):
    rows = pl.read_csv(path)
    rows.with_columns(label=full["label"].gather(rows["table_row"] - 1)).write_csv(path)


def test_a_plan_from_no_labels_to_the_wanted_width(full, tmp_path):
    table, pilot, more = full.drop("label", "id"), tmp_path / "pilot.csv", tmp_path / "more.csv"
    tabular.plan(table, count=100, out=pilot, seed=0)
    label_in(pilot, full)
    found = tabular.plan(pilot, table, width=0.06, out=more, seed=1)
    assert 100 < found.needed < found.needed_without_predictions
    assert pl.read_csv(more)["label"].null_count() == found.to_label == found.needed - 100
    label_in(more, full)
    result = tabular.estimate(more, table)[0].corrected
    assert (result.labelled, result.unlabelled) == (found.needed, 3000 - found.needed)
    assert result.upper - result.lower == pytest.approx(0.06, rel=0.2)
    with pytest.raises(UserError, match="Even labels for all 3,000"):
        tabular.plan(pilot, table, width=0.01)
    with pytest.raises(UserError, match="different predictions"):
        tabular.estimate(pilot, table.reverse())


def test_a_plan_for_power_follows_the_formula(table, tmp_path):
    found = tabular.plan(
        table, label="score", prediction="guess", effect=0.2, out=tmp_path / "r.xlsx"
    )
    assert found.needed_without_predictions == pytest.approx(
        table["score"].var() * (2.8016 / 0.2) ** 2, rel=0.02
    )
    drawn = tabular.plan(table, count=100, cluster="age", out=tmp_path / "c.csv", seed=0)
    rows = pl.read_csv(tmp_path / "c.csv", infer_schema_length=None).head(drawn.to_label)
    assert (
        len(rows) == table.filter(pl.col("age").is_in(rows["age"].implode()))["label"].null_count()
    )


def test_conformal_tables(table, full, tmp_path):
    new = full.filter(table["label"].is_null())
    found = tabular.conformal(table, label="score", prediction="guess", out=tmp_path / "out.csv")
    wanted = stats.conformal_intervals(*arrays(table, "score", "guess"))
    saved = pl.read_csv(tmp_path / "out.csv")
    assert saved["id"].equals(new["id"])
    assert saved["upper"].to_numpy() == pytest.approx(wanted.upper)
    assert len(found.cutoffs) == 1
    sets = tabular.conformal(table.drop_nulls(), new.drop("label"), per_class=True).results
    assert sets["set"].to_list() == stats.conformal_sets(*arrays(table), per_class=True).sets


def test_the_commands(table, tmp_path):
    table.write_csv(path := tmp_path / "t.csv")
    columns = "--label", "label", "--prediction", "prediction"
    found = json.loads(run("estimate", path, *columns, "--level", 90, "--json").stdout)
    assert found["upper"] == pytest.approx(stats.mean(*arrays(table), level=0.9).upper)
    assert (found["labelled"], found["unlabelled"]) == (150, 2850)
    printed = run("estimate", path, "--by", "shop", "--plot", tmp_path / "p.png").stdout
    assert printed.count("predictions only") == 6
    assert "already exists" in run("estimate", path, "--plot", tmp_path / "p.png", status=2).stderr
    assert "--unlabelled" in run("plan", path, "--width", 0.05, "--out", tmp_path / "r.csv").stdout
    assert "is the input" in run("conformal", path, "--out", path, "--force", status=2).stderr
    lines = run(
        "conformal", path, "--label", "score", "--prediction", "guess", "--level", 0.999, "--json"
    ).stdout
    assert json.loads(lines.splitlines()[0]) == {"table_row": 2, "lower": None, "upper": None}
