"""The compiled kernels against naive versions of their definitions."""

from collections import Counter
from math import exp, log, sqrt

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nextaction.core.encoding import encode_words
from nextaction.core.filters import allowing, unseen_by
from nextaction.core.kernels import lists_of
from nextaction.core.ranking import rank_of, top_k, top_of_lists
from nextaction.core.registry import create
from nextaction.core.scores import scores_of
from nextaction.core.sequences import Sessions

words = st.text("abcdef", min_size=2, max_size=7)
logs, prefixes = st.lists(words, min_size=1, max_size=10), st.text("abcdefz", min_size=1, max_size=5)


def assert_scores(name, train, prefix, expected, **settings):
    vocabulary, sessions = encode_words(" ".join(train))
    _, session = encode_words(prefix, vocabulary)
    codes, scores = top_k(
        create(name, **settings).fit(sessions, vocabulary).score(session, "item"), vocabulary.size("item")
    )
    found = dict(zip(vocabulary.decode("item", codes[0], session), scores[0]))
    assert found == pytest.approx({item: expected.get(item, 0) for item in found}, rel=1e-4, abs=1e-6)


@given(logs, prefixes)
def test_itemknn(train, prefix):
    holders = {item: {n for n, session in enumerate(train) if item in session} for item in "abcdefz"}
    scores = Counter()
    for back, a in enumerate(reversed(prefix)):
        for b in holders:
            scores[b] += 0.5**back * len(holders[a] & holders[b]) / sqrt((len(holders[a]) + 2) * (len(holders[b]) + 2))
    assert_scores("itemknn", train, prefix, scores, shrinkage=2.0, decay=0.5)


@given(logs, prefixes)
def test_rules_are_equation_2_13(train, prefix):
    scores = Counter()
    for session in train:
        for i in (i for i, item in enumerate(session) if item == prefix[-1]):
            for j in range(i + 1, len(session)):
                scores[session[j]] += 1 / (j - i)
    assert_scores("rules", train, prefix, scores, history=1)


@given(logs, prefixes, st.booleans())
def test_sknn_is_equations_2_14_and_2_15(train, prefix, weighted):
    scores = Counter()
    for session in train:
        relevance = len(set(session) & set(prefix)) / sqrt(len(set(session)) * len(set(prefix)))
        for item in session:
            scores[item] += relevance if weighted else relevance > 0
    assert_scores("sknn", train, prefix, scores, weighted=weighted, history=20)


@given(logs, prefixes)
def test_vstan(train, prefix):
    backs, scores = {item: prefix[::-1].index(item) for item in prefix}, Counter()
    for age, session in enumerate(reversed(train)):
        if shared := sorted(set(session) & set(prefix), key=backs.get):
            relevance = sum(exp(-backs[item] / 2) for item in shared) / sqrt(len(set(session)) * len(backs))
            relevance *= exp(-age / len(train) / 0.5) * exp(-backs[shared[0]] / 4)
            for item in set(session):
                rarity = 1 + log((len(train) + 1) / (sum(item in other for other in train) + 1))
                scores[item] += relevance * exp(-abs(session.index(item) - session.index(shared[0])) / 3) * rarity
    settings = {"position_scale": 2.0, "age_scale": 0.5, "distance_scale": 3.0, "shared_scale": 4.0, "rarity": 1.0}
    assert_scores("vstan", train, prefix, scores, **settings)


@given(logs, prefixes)
def test_flow_is_personalised_pagerank(train, prefix):
    items, edges, start = "abcdefz", np.zeros((7, 7)), np.zeros(7)
    for session in train:
        for a, b in zip(session, session[1:]):
            edges[items.index(a), items.index(b)] += 1
    for back, item in enumerate(reversed(prefix)):
        start[items.index(item)] += 0.5**back
    walk = edges / np.maximum(edges.sum(axis=1, keepdims=True), 1)
    exact = 0.5 * start / start.sum() @ np.linalg.inv(np.eye(7) - 0.5 * walk)
    assert_scores("flow", train, prefix, dict(zip(items, exact)), damping=0.5, decay=0.5, steps=25, tolerance=0.0)


@given(logs, st.text("abcdefz", min_size=2, max_size=5))
def test_trigram_is_add_one_smoothed(train, prefix):
    items = set("".join(train))
    counts = Counter(s[n + 2] for s in train for n in range(len(s) - 2) if s[n : n + 2] == prefix[-2:])
    assert_scores("3gram", train, prefix, {item: (counts[item] + 1) / (counts.total() + len(items)) for item in items})


@pytest.mark.parametrize("seed", range(60))
def test_top_k_and_rank_follow_one_total_order(seed):
    rng, rows, size, k, mixes = np.random.default_rng(seed), 5, 12, 1 + seed % 15, seed % 4 == 3
    listed = np.array([rng.permutation(size + 2)[: seed % 5] for _ in range(rows)]).reshape(rows, -1)
    values, logits = rng.integers(0, 3, listed.shape), rng.choice([-np.inf, 0, 1, 2], (rows, seed % 9 * (not mixes)))
    prior = np.sort(rng.integers(0, 3, size))[::-1].astype(np.float32)
    scores = scores_of(rows, prior, lists_of(listed, values), logits, tail=1, mixes=mixes)

    only = np.flatnonzero(rng.random(size) < 0.7) if seed % 3 else None
    excluded, seen = rng.integers(0, size + 2, seed % 2 * 2), rng.integers(-1, size + 2, (rows, 3)).astype(np.int32)
    prefixes = Sessions(np.arange(rows) * 3, np.arange(rows) * 3 + seed % 7 // 2, {"item": seen.ravel()}, {}, None)
    allowed = unseen_by(prefixes, "item", allowing(only, size, excluded))

    tops = top_k(scores, k, allowed)[0]
    ranks = np.array([rank_of(scores, np.full(rows, code, np.int32), allowed) for code in range(size + 2)])
    for row in range(rows):
        lower = [*(prior if mixes else logits[row]), *[-np.inf] * size]
        keys = {code: (not mixes, -lower[code], code) for code in range(size)}
        keys |= {code: (0, -value, code) for code, value in zip(listed[row], values[row])}
        barred = {*excluded, *seen[row, : prefixes.lengths[row]]} | ({*range(size)} - {*only} if seed % 3 else set())
        order = [code for code in sorted(keys, key=keys.get) if code not in barred]
        assert tops[row].tolist() == (order + [-1] * k)[:k]
        assert ranks[:, row].tolist() == [
            order.index(code) + 1 if code in order else np.inf for code in range(size + 2)
        ]


@given(st.integers(0, 10_000), st.sampled_from([2, 30, 10_000]), st.integers(1, 60), st.integers(0, 40), st.booleans())
def test_the_best_of_a_long_list_are_those_of_a_sort(seed, distinct_values, k, leaders_excluded, is_limited):
    rng = np.random.default_rng(seed)
    codes, values = rng.permutation(500), rng.integers(0, distinct_values, 500)
    order = codes[np.lexsort((codes, -values))]
    only, excluded = np.arange(0, 500, 7) if is_limited else None, order[:leaders_excluded].tolist()
    found, _ = top_of_lists(lists_of(codes[None], values[None]), allowing(only, 500, excluded), k)
    expected = [code for code in order[leaders_excluded:] if not is_limited or code % 7 == 0][:k]
    assert found[found >= 0].tolist() == expected
