import json

from benchmarks import learning


def test_a_run_of_either_example_is_reduced_to_the_same_points(tmp_path):
    rows = ["step,episodes,recent_return", "10,0,", "20,3,2.0", "80,3,8.0"]
    (tmp_path / "progress.csv").write_text("\n".join(rows))
    procgen = {"training": {"mean": 2.0}, "unseen": {"mean": 1.0}}
    mujoco = {"return": 9.0, "curve": {"20": 2.0, "80": 8.0}}
    curve = {"total_steps": 80, "returns": [max(step, 20) / 10 for step in range(2, 81, 2)]}
    for scores, kept in ((procgen, {"training": 2, "unseen": 1}), (mujoco, {"frozen": 9})):
        (tmp_path / "scores.json").write_text(json.dumps(scores))
        assert learning.summarise(tmp_path) == kept | curve


def test_the_manual_shows_the_recorded_runs():
    results = json.loads(learning.DATA.read_text())
    assert list(results) == list(learning.STUDIES)
    for table in learning.tables(results).values():
        assert table in learning.PAGE.read_text("utf-8")
