"""Each sentence of a comparison, on logs where the truth is known."""

import shlex

import numpy as np
import pandas as pd
import pytest
from conftest import demo_split, run

import nextaction as na
from nextaction.evaluation.comparison import Entry, compare, results_of
from nextaction.reporting.ablation import ablation_blocks
from nextaction.reporting.blocks import Command, Finding
from nextaction.reporting.leaderboards import contest_table, leaderboard
from nextaction.reporting.provenance import task_figure
from nextaction.reporting.report import Report
from nextaction.reporting.runs import COMPARE, TRAIN, open_folds, run_comparison
from nextaction.reporting.training import check_twin, fit_on_everything
from nextaction.reporting.verdicts import opening


def walks(sessions, steps=(0, 1, 2), **columns):
    """Shoppers who go round a ring of 50 items by the same steps, one session a minute."""
    rows = [
        (n, f"i{(n * 7 + step) % 50}", 1.7e9 + 60 * n + at) for n in range(sessions) for at, step in enumerate(steps)
    ]
    return pd.DataFrame(rows, columns=["session_id", "item_id", "time"]).astype({"time": int}).assign(**columns)


@pytest.fixture
def compared(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def compare_on(log, name="log.csv", **given):
        if log is not None:
            log.to_csv(name, index=False)
        report = Report("compare", "", {"data": name, "models": "popular,repeat,markov"} | given, COMPARE)
        found, _ = run_comparison(report, *open_folds(report))
        blocks = list(opening(report, found))
        text = " ".join(f"{block.lead} {block.text}" for block in blocks if isinstance(block, Finding))
        return found, text, [block.text for block in blocks if isinstance(block, Command)]

    return compare_on


@pytest.mark.parametrize("sessions", [3, 20, 140])
def test_too_few_test_sessions_give_no_verdict_and_no_command(compared, sessions):
    found, text, commands = compared(walks(sessions))
    assert "there is no verdict" in text and "use " not in text and not commands
    assert set(contest_table(found.on("item"), results_of(found)).frame["Against the best"]) == {"", "too few sessions"}


def test_a_tie_is_called_a_tie_and_one_model_is_not_a_winner(compared):
    assert (
        "all next items, it is a tie between markov and 2gram" in compared(walks(300), models="popular,markov,2gram")[1]
    )
    assert "only markov was measured" in compared(walks(300), models="markov")[1]


def test_exclude_seen_is_advised_only_where_it_wins(compared):
    steps_on, goes_back = walks(300, (0, 1, 2)), walks(300, (0, 1, 0))
    _, text, (for_all, for_new) = compared(goes_back)
    assert "Leave out" not in text and "--exclude-seen" not in for_all and "--exclude-seen" in for_new
    steps_on["item_id"] = np.where(steps_on.index % 3 == 0, "home", steps_on["item_id"].str[-1])
    _, text, (for_all, _) = compared(steps_on, models="popular")
    assert "Leave out the items already seen" in text and "--exclude-seen" in for_all


def test_the_commands_deploy_what_was_measured(compared, tmp_path):
    log = walks(300, (0, 0, 1, 2)).rename(columns={"item_id": "it's $(the) sku"})
    _, _, (command, _) = compared(log, "-my clicks.csv", columns="item=it's $(the) sku", drop_repeats=True, k=3)
    for program, *arguments in map(shlex.split, command.splitlines()):
        result = run(*arguments, program=program, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
    assert na.load(tmp_path / "model-markov").cleaning.repeats_within > 0
    assert len(pd.read_csv(tmp_path / "next.csv")) == 3 * 300


def test_a_higher_log_loss_is_a_positive_difference_and_worse(compared):
    found, text, _ = compared(walks(300, event=["view", "view", "cart"] * 300), models="popular,markov", target="event")
    worse = contest_table(found.on("event"), results_of(found)).frame.iloc[1]
    assert (worse["Model"], worse["Gap in log_loss"][0], worse["Against the best"]) == (
        "popular",
        "+",
        "worse",
    )
    assert "use markov" in text and "a difference of -" in text


@pytest.mark.parametrize("stray", [0, 2**31 - 1])
def test_a_stray_time_does_not_make_a_log_longer(compared, stray):
    log = pd.concat([walks(300), pd.DataFrame({"session_id": [999], "item_id": "i1", "time": stray})])
    assert "the log covers under a week" in compared(log)[1]


def test_a_log_of_orders_alone_gets_a_verdict(compared):
    found, text, _ = compared(walks(300, event="purchase"))
    assert "For all next items, use markov" in text and len(list(leaderboard(found, results_of(found), "item"))) == 3


def test_the_ablation_speaks_only_of_what_was_fitted(compared):
    folds = compared(walks(300, event=["view", "view", "cart"] * 300))[0].folds

    def sentences(**variants):
        entries = {name.replace("_", "-"): Entry(*given, is_ablation=True) for name, given in variants.items()}
        found = compare(folds, {"hybrid": Entry("popular")} | entries, ["item", "event"])
        return [block.text for block in ablation_blocks(found) if isinstance(block, Finding)]

    assert sentences(hybrid_items_only=("markov", {}, ["item"])) == []
    separate = {"hybrid_separate_item": ("markov", {}, ["item"]), "hybrid_separate_event": ("popular", {}, ["event"])}
    assert sentences(**separate) == ["The single model ties for event; it is worse for item."]


def test_a_prepared_files_cleaning_reaches_the_model(compared, tmp_path):
    walks(300, (0, 0, 1, 2)).to_csv("log.csv", index=False)
    assert run("prepare", "log.csv", "--out", "clean.parquet", "--drop-repeats", "--gap", "5min").returncode == 0
    report = Report("train", "", {"data": "clean.parquet", "model": "markov", "min_support": 2}, TRAIN)
    _, (fold,) = open_folds(report)
    cleaning = fit_on_everything(report, check_twin(report, fold)).cleaning
    assert cleaning.repeats_within > 0 and (cleaning.gap, cleaning.min_support) == (300, 2)


@pytest.mark.parametrize("exclude_seen", [False, True])
def test_what_is_evaluated_is_what_is_served(exclude_seen):
    train, test = demo_split()
    model, sessions = na.fit(train, "markov"), test.groupby("session_id")["item_id"].agg(list)
    cases = [(items[:end], items[end]) for items in sessions for end in range(1, len(items))]
    served = model.predict([prefix for prefix, _ in cases], 5, "item", exclude_seen=exclude_seen)
    lists = served.groupby("session_id")["value"].agg(list)
    hits = np.array([answer in lists[number] for number, (_, answer) in enumerate(cases)])
    is_new = np.array([answer not in prefix for prefix, answer in cases])
    results = na.evaluate(model, test[["session_id", "item_id"]], 5, "item", exclude_seen=exclude_seen)
    recalls = results[results["metric"] == "recall@5"].set_index("test_set")["value"].to_dict()
    assert recalls == pytest.approx({"all": hits.mean()} | ({"new": hits[is_new].mean()} if exclude_seen else {}))
    assert results["value"][0] == recalls["all"] > 0


def regulars(visitors=120, visits=5):
    """Each visit opens on the page where the visitor's last one ended."""
    rows = [
        (
            f"{visitor}-{visit}",
            visitor,
            f"i{(visitor + visit + at) % 200}",
            1_700_000_000 + 10**4 * visit + 9 * visitor + at,
        )
        for visit in range(visits)
        for visitor in range(visitors)
        for at in (0, 1)
    ]
    return pd.DataFrame(rows, columns=["session_id", "visitor_id", "item_id", "time"])


def test_returning_visitors_are_scored_with_their_history_against_both_rules(compared):
    found, text, commands = compared(regulars(), models="markov", windows=2)
    results = results_of(found).query("metric == 'mrr@20'").set_index(["test_set", "model"])["value"]
    assert results["first action", "recent"] == 1 and results["first action", "markov"] < 0.2
    assert set(results["all"].index) == {"markov"}
    assert set(results["returning visitors"].index) == {"markov", "popular", "recent"}
    assert "first action of a visit, no model beats what they saw last" in text and "--per visitor" in commands[-1]
    assert "resampling the 120 test visitors" in text and "History pays" not in text


def test_history_is_advised_where_it_pays(compared):
    log = regulars().assign(item_id=lambda log: "i" + (log["visitor_id"] * (log.index % 2)).astype(str))
    assert "add --history log.csv" in compared(log, models="markov")[1]
    assert "returning" not in compared(log.drop(columns="visitor_id"), models="markov")[1]


def test_evaluate_reads_the_history_and_not_the_answers_in_it():
    log = regulars().assign(item_id=lambda log: "i" + (log["visitor_id"] * (log.index % 2)).astype(str))
    train, test = na.split_by_time(log)
    model = na.fit(train, "recent")

    def recall(test=test, **history):
        return na.evaluate(model, test, k=2, **history)["value"][0]

    assert recall() < 0.1 and recall(history=train) == 1
    assert recall(history=test) == recall()
    without_times = test.drop(columns="time")
    assert recall(without_times, history=without_times) == recall()


def test_an_id_that_all_guests_share_is_not_one_visitor(compared):
    guests = walks(300, visitor_id="guest").assign(time=lambda log: log["time"] + 30_000)
    found, text, _ = compared(pd.concat([regulars(), guests]), models="markov")
    is_guest = np.array(["-" not in session for session in found.folds[0].ids()])
    assert is_guest.sum() > 100 and not found.cases["is_return"][is_guest].any()
    assert found.cases["unit"][is_guest].nunique() > 50


@pytest.mark.filterwarnings("error")
def test_a_log_of_a_few_hours_has_a_time_axis(compared):
    assert "<picture>" in task_figure(compared(walks(250), models="popular")[0].folds[0]).html()
