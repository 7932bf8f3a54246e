import json

from benchmarks import learning


def test_a_curve_weighs_each_rollout_by_its_episodes(tmp_path):
    rows = ["step,episodes,return,gamma", "10,1,8.0,0.99", "20,0,,0.99", "30,3,4.0,0.995"]
    (tmp_path / "progress.csv").write_text("\n".join(rows))
    scores = {"step": 30, "training": {"mean": 2.0}, "unseen": {"mean": 1.0}}
    (tmp_path / "scores.json").write_text(json.dumps(scores))
    summary = learning.summarise(tmp_path)
    assert (summary["steps"], summary["returns"]) == ([20], [5.0])
    assert (summary["training"], summary["unseen"], summary["final_gamma"]) == (2.0, 1.0, 0.995)


def test_the_manual_shows_the_recorded_runs():
    results = json.loads(learning.DATA.read_text())
    assert list(results) == list(learning.VARIANTS)
    assert learning.table(results) in learning.PAGE.read_text("utf-8")
