"""The thesis's proposals: networks that read history, and occasions."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

from nextaction.core.encoding import encode, encode_words
from nextaction.core.filters import ANY
from nextaction.core.history import with_history
from nextaction.core.registry import create
from nextaction.core.scores import probabilities
from nextaction.data.simulate import regulars
from nextaction.models.hybrid.source import Past, Question
from nextaction.models.hybrid.sources.occasions import Occasions
from nextaction.models.neural.anchored import layout_of
from nextaction.models.neural.batches import Batcher, Recipe
from nextaction.models.neural.encoder import blank_state
from nextaction.models.neural.network import layers_of
from nextaction.models.neural.packing import pack
from nextaction.models.neural.updates import _queries
from nextaction.models.neural.visitor import end_to_end
from nextaction.thesis.beyond import item_ranks, trial_of

pytestmark = pytest.mark.usefixtures("quick_compiles")

both_networks = pytest.mark.parametrize("name", ["hrnn", "joined"])


@cache
def shop():
    return trial_of("regulars", regulars(3000, 500), "180d")


def unfitted(name):
    return create("hrnn", width=32, units=16) if name == "hrnn" else create("gru4rec", joined=True, width=32, units=16)


@cache
def network(name):
    return unfitted(name).fit(shop().fold.train, shop().fold.vocabulary)


@both_networks
def test_history_names_a_first_item_and_no_history_gets_best_sellers(name):
    read, withheld = (item_ranks(shop(), network(name), flag)["first item"] for flag in (True, False))
    assert network(name).reads_history and (read <= 20).mean() > (withheld <= 20).mean() + 0.15
    assert (withheld == item_ranks(shop(), shop().fit("popular"))["first item"]).all()


@both_networks
def test_training_and_prediction_read_a_visitor_alike(name):
    model, train = network(name), shop().fold.train
    layout, weights = model.network.layout, model.network.weights
    visits = with_history(train[train.visitors == 0][:3])
    joined = end_to_end(visits)
    batcher, packed = Batcher(layout, Recipe(), joined, np.random.default_rng(0)), pack(joined, 1, 8)
    batcher.shown = joined
    batch = {key: part[0] for key, part in batcher(packed).items() if key != "heads" and part is not None}
    vectors, state = weights["table"][batch["inputs"]], blank_state(layout.design, 1)
    (trained,), _ = _queries(layout.design, None, layers_of(weights), vectors, state, batch | {"kept": 1})
    served = model.network.queries(visits.cases(shortest=0)[0][1:])["item"]
    assert served.shape == (8, 32) and np.allclose(trained, served, atol=2e-3)


@both_networks
def test_nothing_at_or_after_a_case_changes_it_nor_does_its_batch(name):
    model, log = network(name), regulars(3000, 500)
    crowd = with_history(encode(model.vocabulary, log))[2000:2030].cases(shortest=0)[0]
    for row in (0, 31, 62, 87):  # first actions, and later ones
        changed = log.assign(item_id=log["item_id"].where(log.index < crowd.ends[row], "7"))
        again, _ = with_history(encode(model.vocabulary, changed)).cases(shortest=0)
        alone = probabilities(model.score(again[again.ends == crowd.ends[row]], "item"))
        assert np.allclose(alone[0], probabilities(model.score(crowd, "item"))[row], rtol=1e-3, atol=1e-7)


@both_networks
def test_without_returning_visitors_it_is_gru4rec(name):
    vocabulary, _ = encode_words("ab cd")
    plain = create("gru4rec", width=32, units=16).restore(vocabulary, ["item"], {})
    model = unfitted(name).restore(vocabulary, ["item"], {})
    assert not model.reads_history and layout_of(model).design == layout_of(plain).design


def test_occasions_have_nothing_to_say_without_a_date_or_a_year_before():
    def proposed(train, cases):
        source = Occasions("item", layout_of(create("hybrid").restore(shop().fold.vocabulary, ["item"], {})))
        source.learnt = source.learn(Past(train, None))
        offsets, _, values = source.propose(Question(cases, ANY, None, {}))
        assert len(offsets) == len(cases) + 1
        return pd.DataFrame(values, columns=source.counts).sum()

    train, cases = shop().fold.train, shop().cases["next item"]
    assert proposed(train, cases).all() and not proposed(train, cases[:0]).any()
    for seconds in (None, np.nan * cases.seconds):
        assert not proposed(train, replace(cases, seconds=seconds)).any()
    for short in (train[-100:], replace(train, seconds=None)):
        assert not proposed(short, replace(cases, earlier=None)).any()
