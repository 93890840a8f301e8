import re
import shlex
import subprocess
import sys
from pathlib import Path

import typer

from fairdraw.cli.main import app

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


def test_every_command_in_the_docs_parses():
    commands, seen = typer.main.get_command(app).commands, set()
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        script = "".join(re.findall(r"```sh\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
        for line in re.findall(r"^fairdraw ([^>\n]*)", script.replace("\\\n", ""), re.MULTILINE):
            name, *arguments = shlex.split(line, comments=True)
            command = commands[name].commands[arguments.pop(0)] if name == "lab" else commands[name]
            command.make_context(name, arguments)
            seen.add(name)
    assert commands.keys() - seen <= {"demo", "conformal", "export"}  # shown in running text


def test_the_commands_on_pairs_run_as_written(tmp_path):
    for name in ("words.tsv", "test-words.tsv", "new-words.csv"):
        (tmp_path / name).write_text("source\ttarget\nfairdraw\tF EH R\ndwarf\tD W AO R F\n")
    page = (ROOT / "docs" / "tokens.md").read_text("utf-8")
    for line in re.findall(r"^fairdraw .*spoken.*", page, re.MULTILINE):
        arguments = shlex.split(line, comments=True) + ["--steps", "3"] * ("train" in line)
        subprocess.run([sys.executable, "-m", *arguments], cwd=tmp_path, check=True)
    assert (tmp_path / "sounds.csv").read_text().startswith("source,target,")
    assert "exact match" in (tmp_path / "evaluation.html").read_text("utf-8")


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), (page, target)
