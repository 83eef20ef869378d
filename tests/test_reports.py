import ast
import json
import os
import pty
import shutil
import subprocess
import sys
from importlib import import_module

import nbformat
import pandas as pd
import pytest
from conftest import ROOT, assert_one_sentence, run
from papermill.translators import PythonTranslator

from nextaction.benchmarks.stopwatch import script

TOUR = [cell.source for cell in nbformat.read(ROOT / "nbs/index.ipynb", 4).cells if cell.cell_type == "code"]
(PLUGIN,) = [cell for cell in TOUR if "@na.register" in cell]


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "nbs").mkdir()
    shutil.copy(ROOT / "nbs/05_eval.ipynb", tmp_path / "nbs")
    return tmp_path


@pytest.mark.parametrize("notebook", sorted(ROOT.glob("nbs/0*.ipynb")), ids=lambda path: path.stem)
def test_a_notebooks_parameters_are_the_known_ones(notebook):
    cells = [cell for cell in nbformat.read(notebook, 4).cells if cell.cell_type == "code"]
    (cell,) = [cell for cell in cells if "parameters" in cell.metadata.get("tags", [])]
    exec(cell.source, {}, values := {})
    assert [parameter.name for parameter in PythonTranslator.inspect(cell)] == list(values)
    nodes = [node for cell in cells for node in ast.walk(ast.parse(cell.source))]
    (call,) = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) == "Report"]
    name = ast.unparse(call.args[3])
    (module,) = {n.module for n in nodes if isinstance(n, ast.ImportFrom) and name in [a.name for a in n.names]}
    assert values == getattr(import_module(module), name)


def test_papermill_works_as_typed_in_a_terminal_and_shows_the_tours_model(checkout):
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(PLUGIN)]), checkout / "mine.ipynb")
    options = "-p target all -p data demo:4000 -p models repeat,2gram,first -p plugin mine.ipynb".split()
    screen, terminal = pty.openpty()
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], terminal)
    code = subprocess.run(
        [script("papermill"), "nbs/05_eval.ipynb", *options], cwd=checkout, timeout=300, **streams
    ).returncode
    shown = os.read(screen, 10**5).decode()
    assert code == 0 and "The report is " in shown.strip().splitlines()[-1], shown
    report = checkout / shown.strip().splitlines()[-1].rpartition("The report is ")[2]
    results = pd.read_csv(report.with_name("results.csv"))
    assert set(results["target"]) == {"item", "category", "category_l2"} and set(results["test_set"]) == {
        "all",
        "irregular",
    }
    assert set(results[results["oracle"]]["model"]) == {"2gram+filter"}
    table = pd.read_csv(report.parent / "tables/table-4.5.csv")
    assert table["Model"].tolist() == ["repeat", "2gram", "first"]
    assert all("simulated" in file.read_text() for file in report.parent.glob("tables/*.md"))


def test_a_misspelt_parameter_is_an_error_and_a_pipe_does_not_overwrite_the_source(checkout):
    source = (checkout / "nbs/05_eval.ipynb").read_bytes()
    result = run("nbs/05_eval.ipynb", "-p", "traget", "item", program="papermill", cwd=checkout, stdin=subprocess.PIPE)
    assert_one_sentence(result, "did you mean 'target'")
    assert (checkout / "nbs/05_eval.ipynb").read_bytes() == source


def test_a_comparison_in_a_browser_keeps_item_names_as_text(tmp_path, page):
    names = ["=1+1", "<script>alert(1)</script>", "a_b%"]
    log = pd.DataFrame({"session_id": [n // 3 for n in range(900)], "item_id": names * 300})
    log.to_csv(tmp_path / "log.csv", index=False)
    command = [
        "report",
        tmp_path / "log.csv",
        "--out",
        out := tmp_path / "out",
        "--models",
        "repeat,markov",
        "--windows",
        2,
    ]
    assert run(*command, "--save-ranks").returncode == 0
    page.goto((out / "report.html").as_uri())
    findings = page.inner_text("#findings")
    assert (
        findings.strip().startswith("For all next items, use markov")
        and "new to the session" in findings
        and "provisional" in findings
    )
    assert "nextaction fit" in findings and "--exclude-seen" in findings
    assert all(name in page.inner_text("body") for name in names) and page.locator("script").count() == 0
    assert page.evaluate("document.images.length > 0 && [...document.images].every(image => image.naturalWidth > 0)")
    assert pd.read_csv(out / "tables/examples.csv").iloc[:, 0].str.startswith("'=").all()
    assert (
        r"a\_b\%" in (out / "tables/examples.tex").read_text()
        and "<script" not in (out / "tables/examples.md").read_text()
    )
    assert set(pd.read_parquet(out / "ranks.parquet").query("model == 'markov'")["rank"]) == {1}
    assert str(tmp_path) not in json.dumps(json.loads((out / "run.json").read_text()))

    for width, media in [(1280, "screen"), (375, "screen"), (688, "print")]:  # 688 px is A4 within its margins
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(media=media)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    page.emulate_media(media="screen", color_scheme="dark")
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") != "rgb(255, 255, 255)"

    before = (out / "report.html").read_bytes()
    assert_one_sentence(run(*command, "--target", "colour"), "Unknown target")
    assert (out / "report.html").read_bytes() == before


def test_the_tour_works_on_two_columns_in_the_projects_folder(checkout):
    (checkout / "settings.ini").touch()
    log = pd.DataFrame({"session_id": [n // 3 for n in range(150)], "item_id": [f"sku-{n % 7}" for n in range(150)]})
    log.to_csv(checkout / "clicks.csv", index=False)
    cells = [nbformat.v4.new_code_cell(cell.replace('data = "demo:10000"', 'data = "clicks.csv"')) for cell in TOUR]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tour := checkout / "nbs/index.ipynb")
    result = book(tour)
    assert result.returncode == 0, result.stderr
    assert "sku-1" in tour.read_text() and "which is just the share of reloads" in tour.read_text()


def book(path, **variables):
    command = [sys.executable, ROOT / "nbs/book.py", path]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, env=os.environ | variables)


def test_the_book_keeps_the_defaults_and_shows_the_committed_run_without_a_path(tmp_path):
    first = "data = 'demo'\n# book: -p data $NEXTACTION_DATA/shop\n#   -p k 5"
    cells = [nbformat.v4.new_code_cell(first, metadata={"tags": ["parameters"]}), nbformat.v4.new_code_cell()]

    def outcome(source):
        cells[1].source = source
        nbformat.write(nbformat.v4.new_notebook(cells=cells), path := tmp_path / "chapter.ipynb")
        return book(path, NEXTACTION_DATA=str(tmp_path)), nbformat.read(path, 4).cells

    result, (kept, shown) = outcome("import sys; print('noise', file=sys.stderr); data[-4:], k")
    assert result.returncode == 0 and kept.source == first
    assert [output.data["text/plain"] for output in shown.outputs] == ["('shop', 5)"]
    result, (_, shown) = outcome("data")
    assert result.returncode == 1 and "local path" in result.stderr and not shown.outputs
