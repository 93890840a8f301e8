import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run_page(name):
    page, names = (ROOT / "docs" / name).read_text(encoding="utf-8"), {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    return names


def test_the_inference_page_runs_as_written():
    slope = run_page("inference.md")["robust"][1]
    assert slope.lower < 1 < slope.upper


def test_the_python_page_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("python.md")
    assert names["values"].shape == (1000, 2)
    assert Path("points.csv").read_text().startswith("x0,x1\n")


def test_the_evaluating_page_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = run_page("evaluating.md")["measures"]["ode_bits_per_dim"]
    assert abs(found.estimate - 2.05) < 4 * found.se


def test_the_page_on_tokens_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_page("tokens.md")
    assert (names["filled"], names["named"]) == (["one two three"], ["two", "one"])


def test_the_page_on_labs_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_page("learning.md")["findings"][0].theory == 1 / 8


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)
