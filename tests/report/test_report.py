import csv
import json
import re
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
from support import write_run

import jaxrl_e2e as rl
from jaxrl_e2e.evaluation import statistics
from jaxrl_e2e.experiments import report


def tables(*folders):
    assert report.main([*folders, "--out=r.html", "--csv", "r.csv"]) == 0
    found = {}
    with open("r.csv", encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            found.setdefault(row.pop("table"), []).append({k: v for k, v in row.items() if v})
    return found


def figures():
    return json.loads(re.search(r'id="figures">(.*?)</script>', Path("r.html").read_text())[1])


@pytest.mark.parametrize("shape", ["normal", "skewed", "two envs"])
def test_the_interval_covers_a_known_iqm(shape):
    law = scipy.stats.expon() if shape == "skewed" else scipy.stats.norm()
    true = law.expect(lb=law.ppf(0.25), ub=law.ppf(0.75), conditional=True)
    repeats = law.rvs((16, 500), random_state=0)  # Each point of a curve is a trial of its own.
    strata = [repeats[:8] - 0.5, repeats[8:] + 0.5] if shape == "two envs" else [repeats]
    middle, low, high = statistics.iqm_band(strata)
    assert 0.92 <= ((low <= true) & (true <= high)).mean() <= 0.99
    np.testing.assert_allclose(middle, scipy.stats.trim_mean(np.concatenate(strata), 0.25))


def test_the_chance_of_beating_is_mann_whitneys_averaged_over_envs():
    ours, theirs = np.random.default_rng(0).integers(0, 6, (2, 3, 9)).astype(float)
    wanted = scipy.stats.mannwhitneyu(ours, theirs, axis=1).statistic.mean() / 81
    chance, low, high = statistics.chance_of_beating(list(ours), list(theirs))
    assert chance == pytest.approx(wanted)
    assert low < chance < high


@pytest.mark.parametrize("shift", [0, 1, 2.5])
def test_the_interval_of_a_chance_covers_it_with_five_seeds(shift):
    true, draws = (
        scipy.stats.norm.cdf(shift / 2**0.5),
        np.random.default_rng(0).normal(size=(400, 2, 5)),
    )
    _, low, high = np.transpose([statistics.chance_of_beating([a + shift], [b]) for a, b in draws])
    assert ((low <= true) & (true <= high)).mean() >= 0.92
    assert (high - low).min() > 0.3


def test_runs_pool_by_setting_and_atari_is_on_the_human_scale():
    for game, (random, human) in {"Pong": (-20.7, 14.6), "Breakout": (1.7, 30.5)}.items():
        for name, level, seed in (("a", 1, 0), ("b", 1, 3), ("c", 0.5, 0)):
            returns = np.full((3, 10), random + level * (human - random))
            env = f"envpool/{game}-v5"
            write_run(f"runs/{game}{name}", returns, env=env, gamma=level, seed=seed, preset=game)
    found = tables("runs")
    scores = {(row["env"], row["setting"]): row for row in found["scores"]}
    assert float(scores["all", "gamma=1"]["IQM"]) == pytest.approx(1)
    assert float(scores["all", "gamma=0.5"]["95% high"]) == pytest.approx(0.5)
    pooled, few = (scores["envpool/Pong-v5", f"gamma={x}"] for x in (1, 0.5))
    assert (pooled["seeds"], pooled["95% low"], pooled["human-normalised"]) == ("6", "14.6", "1")
    assert few["seeds"] == "3"
    assert "95% low" not in few
    assert {row["setting"] for row in found["seed curve"]} == {"gamma=0.5"}
    assert {(r["setting"], r["probability"]) for r in found["probability"]} == {("gamma=1", "1")}
    assert set(found["settings"][0]) == {"env", "gamma", "preset"}


def test_the_page_and_the_csv_agree_and_show_diverged_and_unfinished_members(capsys):
    returns = np.arange(8)[:, None] * np.arange(1.0, 11)
    returns[2, 4] = np.nan  # No episode ended there.
    write_run("a", returns, diverged=[0])
    write_run("b", returns[:, :5], finished=False, gamma=0.5, total_steps=1000)
    found = tables("a", "b")
    curve = [
        r for r in found["curve"] if (r["setting"], r["metric"]) == ("gamma=0.99", "episode_return")
    ]
    wanted = [3.5 * step - 0.5 * (step == 5) for step in range(1, 11)]
    assert [float(row["IQM"]) for row in curve] == wanted
    assert wanted in [trace["y"] for trace in figures()[0]["data"]]
    assert (found["members"][0]["status"], found["scores"][0]["diverged"]) == ("diverged", "1")
    for text in (capsys.readouterr().err, Path("r.html").read_text()):
        assert "1 of 8 members diverged" in text
        assert "logged 500 of 1,000 steps" in text


def test_names_stay_text_and_the_page_loads_nothing():
    nasty = "=1+1</script><img src=x onerror=alert(1)>"
    write_run("=cmd|x", np.ones((2, 3)), env=nasty, network=nasty)
    write_run("@b", -np.ones((2, 3)), env=nasty)
    found = tables("=cmd|x", "@b")
    assert {row["run"] for row in found["time"]} == {"'=cmd|x", "'@b"}
    assert found["scores"][1]["IQM"] == "-1"
    assert found["scores"][1]["env"] == f"'{nasty}"
    page = Path("r.html").read_text()
    assert "<img src=x" not in page
    assert "<img" not in json.dumps(figures())
    assert not re.search(r"<(script|link)[^>]*(src|href)=.http", page.partition("<script>")[0])


def test_bad_directories_are_named_and_an_earlier_page_survives():
    Path("r.html").write_text("earlier")
    write_run("empty", np.ones((2, 0)), finished=False)
    write_run("cut", np.ones((2, 3)))
    Path("cut/metrics.jsonl").write_text(Path("cut/metrics.jsonl").read_text()[:400])
    write_run("hole", np.ones((2, 3)))
    Path("hole/metrics.jsonl").write_text("?" + Path("hole/metrics.jsonl").read_text())
    causes = dict(gone="does not exist", empty="logged nothing", cut="damaged", hole="damaged")
    for folder, message in causes.items():
        with pytest.raises(rl.UsageError, match=message):
            report.main([folder, "--out=r.html"])
    assert Path("r.html").read_text() == "earlier"
