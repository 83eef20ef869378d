import os
import shutil
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import settings

import nextaction as na
from nextaction.benchmarks.stopwatch import script

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent

SMALL_NETWORK = {"units": 16, "epochs": 3}


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that the two workers finish together."""
    items.sort(key=lambda item: item.path.stem not in ("test_cli", "test_contract", "test_hybrid", "test_spark"))


def run(*arguments, program="nextaction", **options):
    options = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "timeout": 400} | options
    return subprocess.run([script(program), *map(str, arguments)], **options)


def assert_one_sentence(result, *words):
    assert result.returncode == 1
    (line,) = result.stderr.strip().splitlines()
    assert line.startswith("Error: ") and all(word in line for word in words), line


def chain_shop(sessions=800, items=60, seed=0, events=("view", "view", "view", "cart", "purchase")):
    """A shop in which item n is followed by item n + 1 four times in five."""
    rng, rows = np.random.default_rng(seed), []
    for session in range(sessions):
        item = rng.integers(items)
        for _ in range(rng.integers(2, 8)):
            rows.append((f"s{session}", f"i{item}", events[rng.integers(len(events))]))
            item = (item + 1) % items if rng.random() < 0.8 else rng.integers(items)
    return pd.DataFrame(rows, columns=["session_id", "item_id", "event"])


@cache
def demo_split():
    return na.split_by_time("demo:4000:600")


@cache
def fitted(name):
    """Each model is fitted once for all tests. The thesis's networks have one for each target, so they get fewer."""
    if name in ("rnn", "lstm", "mlstm", "gru"):
        return na.fit(demo_split()[0], name, "item,category" if name == "gru" else "item", **SMALL_NETWORK)
    return na.fit(demo_split()[0], name)


@pytest.fixture
def quick_compiles():
    """For tests that compile many networks and train each only briefly."""
    import jax

    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", False)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("NEXTACTION_DATA"):
        pytest.skip("set NEXTACTION_DATA to the folder of real logs")
    return Path(os.environ["NEXTACTION_DATA"])


@pytest.fixture
def page():
    """A real browser's page, which fails the test on a script error or a request to another host."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on the PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        tab, problems = playwright.chromium.launch(executable_path=chromium).new_page(), []
        tab.on("pageerror", lambda error: problems.append(error))
        tab.on("dialog", lambda dialog: (problems.append(dialog.message), dialog.dismiss()))
        local = ("file:", "data:", "http://127.0.0.1:")
        tab.on("request", lambda request: request.url.startswith(local) or problems.append(request.url))
        yield tab
        assert not problems
