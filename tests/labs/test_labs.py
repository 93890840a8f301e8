import json
import re
import shlex
import subprocess
import sys

import pytest

from fairdraw.errors import UserError
from fairdraw.labs import LABS, lab

QUICK = {
    "diffusion": {"repeats": 10, "sizes": [100, 1000], "samples": 4000},
    "speculative": {"draws": 4000, "draft": [1, 1, 1, 1, 0]},
    "watermark": {"repeats": 2000},
    "inference": {"repeats": 150, "unlabelled": 1000},
}


@pytest.fixture(scope="module")
def labs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("labs")
    return folder, {
        name: lab(name, folder / f"{name}.html", **QUICK[name]).findings for name in LABS
    }


def rows(findings, table, quantity, **case):
    chosen = [x for x in findings if (x.table, x.quantity) == (table, quantity)]
    return [x for x in chosen if x.case.items() >= case.items()]


def gap(finding):
    return abs(finding.estimate - finding.theory) / finding.se


def is_exact(finding):
    """Others have a theory that the lab sets out to depart from, or that holds in the limit."""
    if finding.quantity == "mean standard error" or finding.table == "schedules":
        return False
    return finding.theory is not None and finding.case.get("sampler", "DDPM") == "DDPM"


@pytest.mark.parametrize("name", LABS)
def test_simulation_agrees_with_theory(labs, name):
    gaps = [gap(finding) for finding in labs[1][name] if is_exact(finding)]
    assert len(gaps) > 20
    assert max(gaps) < 4.5
    assert 0.3 < sum(x**2 for x in gaps) / len(gaps) < 2  # so the errors are of the right size


def test_dropping_the_noise_or_the_steps_shows(labs):
    found, within = labs[1]["diffusion"], "variance within a peak"
    assert (
        rows(found, "reverse", within, sampler="DDPM without its noise term")[0].estimate < 0.25 / 5
    )
    assert gap(rows(found, "reverse", within, sampler="DDIM")[0]) < 4
    assert all(gap(x) > 4 for x in rows(found, "schedules", within, steps=25))
    wrong, right = rows(found, "schedules", "variance", steps=100)[:2]
    assert gap(wrong) > 4 > gap(right)


def test_the_wrong_rule_is_biased(labs):
    (bias,) = rows(labs[1]["speculative"], "wrong rule", "bias", draft="with a zero", token="A")
    assert bias.theory == pytest.approx(0.4 * 0.4 - 0.4)
    assert bias.estimate < -10 * bias.se


def test_the_binomial_figures_are_the_textbooks_and_reuse_breaks_them(labs):
    found = labs[1]["watermark"]
    power = rows(found, "lengths", "detections")
    assert [x.case["cut-off"] for x in power] == [34, 63, 117]
    assert [x.theory for x in power] == pytest.approx([0.7811, 0.9794, 1], abs=1e-4)
    assert rows(found, "reuse", "false alarms", tables=1)[0].estimate > 0.2


def test_plain_ppi_can_lose_and_the_default_does_not(labs):
    labels, plain, best, default = rows(
        labs[1]["inference"], "losses", "mean standard error", case="c = 2.5"
    )
    assert best.estimate < 1.02 * default.estimate < 0.7 * labels.estimate < 0.7 * plain.estimate


def test_a_report_gives_the_command_that_makes_it_again(labs, tmp_path):
    page = (labs[0] / "speculative.html").read_text("utf-8")
    arguments = shlex.split(re.search(r"<pre>(fairdraw .*?)</pre>", page)[1])
    command = [sys.executable, "-m", *arguments, "--json"]
    lines = subprocess.run(
        command, cwd=tmp_path, capture_output=True, check=True
    ).stdout.splitlines()
    assert [json.loads(x)["estimate"] for x in lines] == [
        x.estimate for x in labs[1]["speculative"]
    ]


def test_bad_parameters_are_named(labs):
    for message, (name, options) in {
        "must be one of": ("chemistry", {}),
        "--signals": ("diffusion", {"signals": [1.5]}),
        "a weight for each": ("speculative", {"draft": [1, 2]}),
        "--words": ("watermark", {"words": 40}),
        "already exists": ("inference", {"out": labs[0] / "inference.html"}),
    }.items():
        with pytest.raises(UserError, match=message):
            lab(name, **options)


@pytest.mark.parametrize("name", LABS)
def test_a_report_shows_in_a_browser_and_fetches_nothing(labs, browser, name):
    page, fetched = browser.new_page(viewport={"width": 1100, "height": 800}), []
    page.on("request", lambda request: fetched.append(request.url))
    page.goto(address := (labs[0] / f"{name}.html").as_uri())
    assert [url for url in fetched if not url.startswith("data:")] == [address]
    widths = page.evaluate("[...document.images].map(image => image.naturalWidth)")
    assert len(widths) >= 2
    assert min(widths) > 500
    assert page.evaluate("document.documentElement.scrollWidth") == 1100
    assert not re.search(r"\bnan\b", page.inner_text("body"))
