"""The notebooks and the manual as a reader finds them."""

import json
import re
import subprocess

import pytest
from conftest import ROOT

NOTEBOOKS = sorted(path for path in ROOT.glob("nbs/**/*.ipynb") if ".ipynb_checkpoints" not in path.parts)


def cells_of(path):
    return json.loads(path.read_text("utf-8"))["cells"]


def prose_of(path):
    if path.suffix == ".md":
        return path.read_text("utf-8")
    return "\n".join("".join(cell["source"]) for cell in cells_of(path) if cell["cell_type"] == "markdown")


def all_links():
    return [
        (path, link)
        for path in [*NOTEBOOKS, *ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
        for link in re.findall(r"\]\((?!https?:|#)([^)\s#]+)", re.sub(r"\$[^$]*\$", "", prose_of(path)))
    ]


def test_every_link_leads_somewhere():
    assert len(links := all_links()) > 100
    assert [f"{path.relative_to(ROOT)}: {link}" for path, link in links if not (path.parent / link).exists()] == []


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="only git can tell a committed report from a reader's own")
def test_something_links_to_every_committed_report():
    listed = subprocess.check_output(["git", "ls-files", "reports/*/report.html"], cwd=ROOT, text=True).splitlines()
    linked = {(path.parent / link).resolve() for path, link in all_links()}
    assert listed and [page for page in listed if (ROOT / page).resolve() not in linked] == []


@pytest.mark.parametrize(
    "folder", sorted({path.parent for path in NOTEBOOKS} - {ROOT / "nbs"}), ids=lambda path: path.name
)
def test_a_folder_opens_with_an_overview_that_names_its_notebooks(folder):
    overview = prose_of(folder / "00_overview.ipynb")
    assert [path.name for path in sorted(folder.glob("*.ipynb"))[1:] if f"({path.name})" not in overview] == []


def test_no_kept_output_holds_an_error_a_warning_or_a_local_path():
    def is_bad(output):
        text = json.dumps(
            output.get("text") or {kind: part for kind, part in output.get("data", {}).items() if "text" in kind}
        )
        return (
            output["output_type"] == "error"
            or output.get("name") == "stderr"
            or re.search(r"/(tmp|home|root|work|Users)/", text)
        )

    outputs = [(path, output) for path in NOTEBOOKS for cell in cells_of(path) for output in cell.get("outputs", [])]
    assert len(outputs) > 100 and {str(path.relative_to(ROOT)) for path, output in outputs if is_bad(output)} == set()
