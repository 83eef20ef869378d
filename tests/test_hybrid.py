import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from conftest import chain_shop, demo_split, fitted, run

import nextaction as na
from nextaction.core.vocabulary import Vocabulary
from nextaction.models.hybrid.neighbours import FEW, nearest
from nextaction.models.hybrid.source import SOURCES

SMALL = {"width": 16, "units": 16}


def mrr(model, test):
    return na.evaluate(model, test, target="item")["value"][1]


def test_it_keeps_its_lead_with_and_without_signals():
    train, test = na.split_by_time("demo:30000:1500", "27d")
    hybrid, *rivals = (na.fit(train, name, "item") for name in ("hybrid", "gru4rec", "vstan"))
    for asked in (test, test[["session_id", "item_id"]]):
        assert mrr(hybrid, asked) > max(mrr(rival, asked) for rival in rivals) + 0.007


def test_whole_actions_agree_with_their_parts():
    table = fitted("hybrid").predict([[{"item": "7", "event": "addtocart"}]], 1000, "item,action")
    actions, items = table.query("target == 'action'"), table.query("target == 'item'").set_index("value")["score"]
    assert np.allclose(actions.groupby("value")["score"].sum()[items.index[:5]], items[:5], atol=1e-3)
    categories = demo_split()[0].dropna(subset="category").groupby("item_id")["category"].first()
    assert (actions["category"] == actions["value"].map(categories))[
        actions["value"].isin(categories.index)
    ].mean() > 0.9


@pytest.mark.parametrize("seed", range(2))
def test_it_is_the_carted_item_that_is_bought(seed):
    rng, rows = np.random.default_rng(seed), []
    for session, (item, other) in enumerate(rng.integers(0, 60, (1000, 2))):
        ending = (item, "purchase") if rng.random() < 0.4 else (other, "view")
        rows += [(session, item, "view"), (session, item, "cart"), (session, *ending)]
    model = na.fit(pd.DataFrame(rows, columns=["session_id", "item_id", "event"]), seed=seed, **SMALL)
    top = model.predict([[{"item": 7, "event": "view"}, {"item": 7, "event": "cart"}]], 1, "action").iloc[0]
    assert (top["value"], top["event"]) == ("7", "purchase") and 0.2 < top["score"] < 0.6


@pytest.mark.parametrize("seed", range(3))
def test_a_new_product_is_understood_and_recommended_through_its_category(seed):
    rng = np.random.default_rng(seed)
    categories = np.repeat(rng.integers(0, 30, 1500), 3)
    log = pd.DataFrame({"session_id": np.arange(4500) // 3, "item_id": categories * 100 + rng.integers(0, 5, 4500)})
    ids = np.arange(30).repeat(6) * 100 + np.tile(np.arange(6), 30)
    catalogue = pd.DataFrame({"item_id": ids, "category": ids // 100})
    model = na.fit(log, targets="item", catalogue=catalogue, seed=seed, **SMALL)
    after_old = model.predict([[n * 100] for n in range(30)], k=20)
    after_new = model.predict([[n * 100 + 5] for n in range(30)], k=4)
    assert (after_old["value"].astype(int) == after_old["session_id"] * 100 + 5).sum() >= 28
    assert (after_new["value"].astype(int) // 100 == after_new["session_id"]).mean() > 0.9


def test_it_says_what_it_did_on_a_tiny_log(tmp_path):
    na.fit(demo_split()[0].head(40)).save(tmp_path)
    model = na.load(tmp_path)
    assert model.name == "hybrid" and "too few" in model.model.notes[0]
    assert "new" in model.predict([["new"]], target="item")["value"].tolist()
    assert len(model.predict([[]], 3, "action")) == 3


def test_a_saved_model_reads_its_columns_by_name(tmp_path, monkeypatch):
    fitted("hybrid").save(tmp_path)
    manifest, session = json.loads((tmp_path / "model.json").read_text()), [["7", "12", "7"]]
    assert "item/covisits/after the last" in manifest["features"]
    assert len(set(manifest["features"])) == len(manifest["features"])

    class Rearranged(SOURCES["profile"]):
        def describe(self, *arguments):
            for names, values in super().describe(*arguments):
                yield ("added later", *names[::-1]), np.concatenate([values[:, :1] + 99, values[:, ::-1]], axis=1)

    monkeypatch.setitem(SOURCES, "profile", Rearranged)
    pd.testing.assert_frame_equal(na.load(tmp_path).predict(session), fitted("hybrid").predict(session))
    monkeypatch.setitem(SOURCES, "profile", na.Source)
    with pytest.raises(na.InputError, match="category/profile/age"):
        na.load(tmp_path).predict(session)


def test_counts_alone_can_be_the_sources():
    model = na.fit(chain_shop()[["session_id", "item_id"]], sources="covisits,session", **SMALL)
    assert {name.split("/")[1] for name in model.model.features} == {"covisits", "session"}
    assert model.predict([["i10"]], k=1)["value"][0] == "i11"
    with pytest.raises(na.InputError, match="did you mean 'covisits'"):
        na.fit(chain_shop(), sources="covisit")


def test_loading_and_predicting_need_no_heavy_library(tmp_path):
    fitted("hybrid").save(tmp_path)
    code = "import sys, nextaction as na; na.load('.').predict_one(['7'], exclude_seen=True)\n"
    code += "print({'jax', 'keras', 'faiss', 'pandas', 'duckdb', 'pyarrow'} & set(sys.modules))"
    assert run("-c", code, program="python", cwd=tmp_path).stdout.strip() == "set()"


def test_a_request_allocates_nothing_as_large_as_the_catalogue(tmp_path):
    fitted("hybrid").save(tmp_path)
    model, more = na.load(tmp_path), 400_000
    small = model.model.vocabulary
    grown = Vocabulary(
        small.labels | {"item": np.append(small.labels["item"], [f"unclicked {n}" for n in range(more)])},
        small.counts | {"item": np.pad(small.counts["item"], (0, more))},
        {level: np.pad(codes, (0, more)) for level, codes in small.item_categories.items()},
        small.has_times,
        small.has_history,
    )
    model = replace(model, model=model.model.restore(grown, model.targets, model.model.state))
    stock = model.stock(grown.labels["item"][::2])
    choices = {"exclude_seen": True, "exclude": ["12"], "available": stock, "category": small.labels["category_l1"][0]}
    for options in ({}, choices):
        model.predict_one(["7", "12"], **options)
        tracemalloc.start()
        answer = model.predict_one(["3", "9", "unknown"], **options)
        peak, _ = tracemalloc.get_traced_memory()[1], tracemalloc.stop()
        assert len(answer["item"]) == 20 and peak < more


def test_the_index_finds_most_true_neighbours():
    rng = np.random.default_rng(0)
    vectors = rng.standard_normal((100, 16))[rng.integers(0, 100, FEW + 500)] + 0.3 * rng.standard_normal(
        (FEW + 500, 16)
    )
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    found, exact = nearest(vectors, count=20, wanted=np.arange(50)), np.argsort(-vectors[:50] @ vectors.T)[:, :20]
    assert np.mean([np.isin(exact[row], found[row]) for row in range(50)]) > 0.9 and (found[50:] == -1).all()
