"""`breed`: a population of separate jobs, some of whose files are bad."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import TESTS, TINY, contents, lines, probe

import jaxrl_e2e as rl
from jaxrl_e2e.config import flagfiles
from jaxrl_e2e.experiments import breed, report, train
from jaxrl_e2e.storage import weights

RATES, GOOD = [0.0, 0.001, 0.003, 0.05], ["0.npz", "1.npz", "2.npz", "3.npz"]
SERVER = [f"--env={probe('Hidden')}", "--out=next", "--learning_rate=loguniform(1e-4,0.1)"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    flags = dict(total_steps=512, critic_obs=(), entropy_coef="linear(0.01,0)", num_epochs=4)
    flags |= TINY
    return rl.train(
        probe("Hidden"), learning_rate=RATES, run_dir=tmp_path_factory.mktemp("r"), **flags
    )


@pytest.fixture(autouse=True)
def uploaded(run, in_empty_folder):
    for member, name in enumerate(GOOD):
        run.policy(member).export(name)


def altered(name, change=lambda x: x + 1e-3, **notes):
    arrays, old = weights.read_npz("0.npz")
    notes["flags"] = old["flags"] | notes.get("flags", {})
    weights.write_npz(
        Path(name), {n: change(x) if "bias" in n else x for n, x in arrays.items()}, old | notes
    )
    return name


def test_a_file_carries_its_own_settings_and_score(run):
    notes = weights.read_npz("3.npz")[1]
    assert (notes["flags"]["learning_rate"], notes["flags"]["entropy_coef"]) == (
        0.05,
        "linear(0.01,0.0)",
    )
    assert notes["score"] == run.summary["members"][3]["episode_return"]


def test_bad_files_are_refused_by_name_and_the_jobs_train_and_descend(capsys):
    Path("cut.npz").write_bytes(Path("1.npz").read_bytes()[:-900])
    with zipfile.ZipFile("huge.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("learner.params.x.npy", bytes(2_000_000))
    np.savez("pickled.npz", **{"learner.params.x": np.array([print], object)})
    bad = {
        "cut.npz": "damaged",
        "huge.npz": "--max_megabytes",
        "pickled.npz": "damaged",
        "absent.npz": "damaged",
        shutil.copy("2.npz", "copy.npz"): "same weights as 2.npz",
        altered("nan.npz", lambda x: x * np.nan, score=99): "not finite",
        altered("wide.npz", lambda x: x.repeat(2), score=99): "another network",
        altered("code.npz", score=99, flags={"agent": "evil.py:A"}): "another network",
        altered("line.npz", score=99, flags={"preset": "none\n--env=evil.py:A"}): "notes",
        altered("rate.npz", lambda x: x + 3e-3, flags={"gamma": "abc"}): "flags are not valid",
        altered("liar.npz", lambda x: x + 2e-3, score=99): "claims 99",
    }
    assert (
        breed.main([*GOOD, *bad, *SERVER, "--population=4", "--episodes=200", "--max_megabytes=1"])
        == 0
    )
    warnings, rows = capsys.readouterr().err, {x["file"]: x for x in lines("next/lineage.jsonl")}
    for name, cause in bad.items():
        assert f"{name} is refused" in warnings
        assert cause in rows[name]["refused"]
        assert not rows[name]["jobs"]
    assert rows["3.npz"]["jobs"] == [0, 3]
    assert rows["3.npz"]["score"] > 1.8

    shutil.move("next", "moved")
    assert train.main([*flagfiles.expand(["--flagfile=moved/3.flags"]), "--run_dir=job"]) == 0
    job = rl.load_run("job")
    assert job.config["learning_rate"] != 0.05
    assert 1e-4 <= job.config["learning_rate"] <= 0.1
    assert job.metrics["episode_return"][0, 0] > 1.6
    assert job.config["hidden_sizes"] == [8]
    breed.main([str(job.policy().export("child.npz")), *SERVER])
    (child,) = lines("next/lineage.jsonl")
    assert (child["generation"], child["parents"]) == (1, [rows["3.npz"]["id"]])
    assert report.main(["moved", "next"]) == 0
    drawn = json.loads(
        Path("report.html").read_text().split('id="figures">')[1].split("</script>")[0]
    )
    assert drawn[0]["data"][0]["y"][:2] == pytest.approx(
        [rows["3.npz"]["score"], child["score"]], rel=1e-3
    )


def test_no_single_file_sets_a_flag_for_all():
    odd = altered("odd.npz", score=-1, flags={"learning_rate": 1e9, "num_epochs": 999})
    breed.main([odd, *GOOD, *SERVER[:2]])
    assert {"--learning_rate=0.003", "--num_epochs=4"} <= set(
        Path("next/0.flags").read_text().split()
    )


def test_an_average_is_that_of_the_best_two():
    names = [
        altered(f"{score}_.npz", lambda x, by=score: x + by, score=score) for score in (1, 2, 4)
    ]
    breed.main([*names, *SERVER, "--merge=average"])
    start, job = (weights.read_npz(name)[0] for name in ("0.npz", "next/2.npz"))
    assert job["learner.params.value.bias"] == pytest.approx(start["learner.params.value.bias"] + 3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([*GOOD, "--out=next"], "Give your own copy as --env"),
        ([*GOOD, *SERVER, "--out=."], "could replace 0.npz"),
        (["absent.npz", *SERVER], "Every file was refused"),
        ([*GOOD, *SERVER, "--num_envs=choice(1,2)"], "cannot vary"),
        ([*GOOD, *SERVER, "--gama=0.9"], "gamma"),
    ],
)
def test_nothing_is_written_on_bad_input(words, message):
    with pytest.raises(rl.UsageError, match=message):
        breed.main(words)
    assert not Path("next").exists()


@pytest.mark.parametrize("name", ["0.npz", "7.npz", "1.flags", "lineage.jsonl"])
def test_no_file_of_the_users_is_replaced(name):
    uploads = sorted(map(str, (TESTS / "revision_1" / "uploads").iterdir()))
    Path("kept").mkdir()
    shutil.copy(uploads[0], Path("kept", name))
    before = contents("kept")
    with pytest.raises(rl.UsageError, match=f"{name} was not written by breed"):
        breed.main([*uploads, "--out=kept"])
    assert contents("kept") == before
