import warnings

import numpy as np
import pytest
from conftest import SMALL_NETWORK, demo_split, fitted

import nextaction as na
from nextaction.core.encoding import encode_words
from nextaction.core.ranking import top_k
from nextaction.core.registry import create
from nextaction.models.neural.cells import CELLS
from nextaction.models.neural.encoder import Design
from nextaction.models.neural.keras_cells import LAYERS, keras_on_jax
from nextaction.models.neural.network import Layout, Network, blank_weights, layers_of

pytestmark = pytest.mark.usefixtures("quick_compiles")


def mrr(model, test=None, target="item"):
    results = na.evaluate(model, demo_split()[1] if test is None else test, target=target)
    return results.set_index("metric")["value"]["mrr@20"]


@pytest.mark.parametrize(("cell", "loss"), [("lstm", "bpr-max"), ("mlstm", "top1"), ("rnn", "softmax")])
def test_gru4rec_learns_order_with_each_cell_and_loss(cell, loss):
    vocabulary, train = encode_words("ab cd ef gh " * 300)
    model = create("gru4rec", cell=cell, loss=loss, width=16, units=16, lean=1.0).fit(train, vocabulary)
    codes, _ = top_k(model.score(encode_words("a c e g", vocabulary)[1], "item"), 1)
    assert "".join(vocabulary.labels["item"][codes[:, 0]]) == "bdfh"


def test_the_printed_recipe_and_the_modified_loss_train():
    settings = {"units": 16, "epochs": 15, "patience": 0, "optimiser": "adam", "rate": 0.05, "embedding": False}
    plain, modified = (na.fit(demo_split()[0], "gru", "category", p=p, **settings) for p in (0.999, 0.01))
    assert mrr(plain, target="category") > mrr(fitted("popular"), target="category")
    assert not np.allclose(plain.predict([["1"]])["score"], modified.predict([["1"]])["score"], atol=1e-3)


@pytest.mark.parametrize("cell", CELLS)
def test_a_network_predicts_as_a_masked_keras_layer_does(cell):
    keras, rng = keras_on_jax(), np.random.default_rng(0)

    class Multiplicative(keras.layers.LSTMCell):
        def build(self, shape):
            super().build(shape)
            self.factors = [self.add_weight(shape=(4, 4)) for _ in range(2)]

        def call(self, x, states, training=False):
            return super().call(x, [(x @ self.factors[0]) * (states[0] @ self.factors[1]), states[1]])

    vocabulary, sessions = encode_words("abcab c ba")
    layout = Layout(Design(("item",), ("item",), cell=cell, units=4, width=4), vocabulary)
    weights = {name: rng.standard_normal(array.shape, np.float32) for name, array in blank_weights(layout, rng).items()}
    theirs = (getattr(keras.layers, LAYERS[cell]) if cell in LAYERS else Multiplicative)(4)
    theirs.build((None, 4))
    theirs.set_weights(layers_of(weights))
    rows = keras.utils.pad_sequences(np.split(sessions.codes["item"] + 1, sessions.starts[1:]), padding="post")
    with warnings.catch_warnings(action="ignore"):  # Keras warns, wrongly, that the layer ignores masks
        expected = keras.layers.RNN(theirs)(weights["table"][rows], mask=rows > 0)
    assert np.allclose(Network(layout, weights).queries(sessions)["item"], expected, atol=1e-4)


def test_training_that_diverges_is_an_error():
    with pytest.raises(na.InputError, match="diverged"):
        na.fit(demo_split()[0], "gru", "item", **SMALL_NETWORK, rate=1e38)
