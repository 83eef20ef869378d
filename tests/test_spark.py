"""A real Spark on loopback, whose two executors are processes of their own."""

import shutil
from pathlib import Path

import pandas as pd
import psutil
import pytest
from test_cli import invoke

import nextaction as na
from nextaction.data.spark import spark_session

pytestmark = pytest.mark.skipif(not shutil.which("java"), reason="Spark needs Java")


@pytest.fixture(scope="module", autouse=True)
def spark():
    import pyspark

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SPARK_MASTER", "local-cluster[2,1,1024]")
        patch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
        patch.setenv("SPARK_HOME", str(Path(pyspark.__file__).parent))
        patch.setenv("SPARK_SCALA_VERSION", "2.13")
        patch.setenv("PYSPARK_SUBMIT_ARGS", "--conf spark.sql.shuffle.partitions=3 pyspark-shell")
        yield (session := spark_session())
        session.stop()


@pytest.fixture
def log(tmp_path):
    frame = na.read_log("demo:1000")
    frame.loc[::50, "visitor_id"] = None
    frame.assign(time=frame["time"].dt.floor("min")).to_parquet(tmp_path / "log.parquet")
    return tmp_path / "log.parquet"


def test_prepare_gives_duckdbs_rows(log, tmp_path):
    for engine in ("duckdb", "spark"):
        invoke(
            "prepare",
            log,
            "--preset",
            "thesis",
            "--events",
            "view",
            "--engine",
            engine,
            "--out",
            tmp_path / f"{engine}.parquet",
        )
    expected = pd.read_parquet(tmp_path / "duckdb.parquet")
    assert len(expected) > 300
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "spark.parquet"), expected)
    children = psutil.Process().children(recursive=True)
    commands = [" ".join(child.as_dict(["cmdline"], ad_value=[])["cmdline"]) for child in children]  # some are zombies
    assert sum("CoarseGrainedExecutorBackend" in command for command in commands) == 2


def test_predict_gives_duckdbs_rows(log, tmp_path):
    invoke("fit", "demo:4000", "--model", "markov", "--events", "addtocart,view", "--out", tmp_path / "model")
    said, tables = [], []
    for engine in ("duckdb", "spark"):
        said.append(
            invoke("predict", tmp_path / "model", log, "--k", 3, "--engine", engine, "--out", tmp_path / "next.csv")
        )
        tables.append(
            pd.read_csv(tmp_path / "next.csv").sort_values(["session_id", "target", "rank"], ignore_index=True)
        )
    assert said[0].splitlines()[-1] == said[1].splitlines()[-1]
    pd.testing.assert_frame_equal(*tables)
