"""We are a guest in the user's process, and on the user's machine."""

import json
import os
import pickle
import shutil
import signal
import subprocess
import sys

import nbformat
import papermill
import pytest
from conftest import ROOT, fitted, run
from nbclient import NotebookClient
from threadpoolctl import threadpool_info, threadpool_limits

import nextaction as na
from nextaction.core.contract import each_batch

SESSIONS = [["1", "7"]] * 300  # enough for several batches, and so for threads


def python(code, *arguments, **options):
    result = run("-c", f"import os, sys, nextaction as na\n{code}", *arguments, program="python", **options)
    assert result.returncode == 0, result.stderr[-2000:]
    return result.stdout.strip()


@pytest.mark.parametrize("name", ["markov", "gru4rec", "hybrid"])
def test_a_used_model_can_be_pickled(name):
    model = fitted(name)
    category = model.model.vocabulary.labels["category"][:2]
    before = model.predict(SESSIONS, category=category)
    assert pickle.loads(pickle.dumps(model)).predict(SESSIONS, category=category).equals(before)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_used_model_works_after_a_fork_and_beside_another_keras_backend(tmp_path):
    fitted("hybrid").save(tmp_path)
    code = """
import multiprocessing, keras, pandas as pd
before, model = dict(os.environ), na.load(sys.argv[1])
def ask(_=None):
    log = pd.DataFrame({"session_id": range(300), "item_id": "7"})
    return model.predict(log)["value"].tolist(), model.predict_one(["7"])
expected = ask()
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.apply_async(ask).get(100) == expected
print(keras.backend.backend(), dict(os.environ) == before)
"""
    assert python(code, tmp_path, env=os.environ | {"KERAS_BACKEND": "numpy"}) == "numpy True"


def test_fitting_changes_no_setting_of_the_process():
    code = """
import jax, multiprocessing, psutil
settings = lambda: (
    os.environ.get("KERAS_BACKEND"), os.getcwd(), jax.config.values["jax_compilation_cache_dir"],
    multiprocessing.get_start_method(allow_none=True), psutil.Process().children(),
)
before = settings()
na.fit("demo:1000", "rnn", "item", units=4, epochs=1)
print(settings() == before)
"""
    assert python(code, env={name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}) == "True"


@pytest.mark.skipif(os.name != "posix", reason="it needs file modes")
def test_a_read_only_install_and_home(tmp_path):
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] * (os.getuid() == 0)  # root may write anywhere
    if as_a_user and not shutil.which("setpriv"):
        pytest.skip("root needs setpriv to give up its right to write")
    image = tmp_path / "image"
    shutil.copytree(ROOT / "nextaction", image / "nextaction", ignore=shutil.ignore_patterns("__pycache__"))
    fitted("popular").save(image / "model")
    for path in [image, *image.rglob("*")]:
        path.chmod(0o555)
    code = """
import os, nextaction.app.cli
assert not os.access(nextaction.__path__[0], os.W_OK) and not os.access(os.environ["HOME"], os.W_OK)
nextaction.app.cli.main()
"""
    command = [*as_a_user, sys.executable, "-c", code, "predict", "model", "demo:200", "--out", tmp_path / "next.csv"]
    environment = {"HOME": str(image), "PYTHONPATH": str(image), "PATH": os.environ["PATH"]}
    result = subprocess.run(command, cwd=image, env=environment, capture_output=True, text=True)
    for path in [image, *image.rglob("*")]:
        path.chmod(0o755)
    assert result.returncode == 0 and "Wrote predictions" in result.stdout, result.stderr[-2000:]


def test_a_report_runs_on_this_python_whatever_the_environment(tmp_path, monkeypatch):
    (other := tmp_path / "jupyter" / "kernels" / "python3").mkdir(parents=True)
    (other / "kernel.json").write_text(json.dumps({"argv": ["false"], "display_name": "Another", "language": "python"}))
    (long := tmp_path / ("long" * 30)).mkdir()
    for name, value in {"JUPYTER_PATH": tmp_path / "jupyter", "TMPDIR": long, "KERAS_BACKEND": "torch"}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr("tempfile.tempdir", None)
    earlier = signal.signal(signal.SIGTERM, handler := lambda *_: None)
    try:
        page = na.report(na.read_log("demo:4000"), tmp_path / "out", models=["popular", "markov"], target="item", k=5)
    finally:
        assert signal.signal(signal.SIGTERM, earlier) is handler
    assert "markov" in page.read_text() and os.environ["KERAS_BACKEND"] == "torch" and not any(long.iterdir())


def test_a_notebook_shows_a_bar_and_keeps_none(tmp_path):
    code = """
import time
from nextaction.core.progress import progress
for step in progress(range(9), "Working", delay=0.001, mininterval=0):
    time.sleep(0.01)
    if step == 3:
        break
"""
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata={"kernelspec": kernel})
    nbformat.write(notebook, tmp_path / "in.ipynb")
    with (tmp_path / "terminal").open("w") as terminal:
        saved = papermill.execute_notebook(tmp_path / "in.ipynb", None, engine_name="nextaction", stderr_file=terminal)
    assert "Working: 100%" in (tmp_path / "terminal").read_text() and not saved.cells[0].outputs

    class Watching(NotebookClient):
        def process_message(self, message, *arguments):
            shown.append(str(message["content"].get("data")))
            return super().process_message(message, *arguments)

    shown = []
    outputs = Watching(notebook).execute().cells[0].outputs
    assert '<progress value="2" max="9">' in "".join(shown)
    assert [(output.output_type, output.data) for output in outputs] == [("display_data", {})]


def test_overlapping_batches_leave_the_matrix_library_its_threads():
    with threadpool_limits(2, "blas"):
        first, second = (each_batch(range(3), lambda rows: (), size=1) for _ in range(2))
        next(first), next(first), next(second), next(second)
        assert len([*first, *second]) == 2
        assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {2}
