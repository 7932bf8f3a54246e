import numpy as np
import pytest
import torch

import sac_demos
from sac_demos import Agent, Options
from vecprep import Normalizer
from vecprep.replay import DemoBuffer, ReplayBuffer

SHORT = {"total_steps": 60, "random_steps": 40, "batch_size": 16, "evaluation_episodes": 2}


@pytest.mark.slow
def test_updates_find_the_values_and_the_best_action_of_a_two_step_task():
    """Torque a pays -(a - 1)^2 a step later, so only the discounted target leads to it."""
    torch.manual_seed(0)
    random, count = np.random.default_rng(0), 500
    start, middle = np.zeros((count, 3), np.float32), np.ones((count, 3), np.float32)
    action, no = random.uniform(-2, 2, (count, 1)).astype(np.float32), np.zeros(count, bool)
    middle[:, 1] = action[:, 0]
    buffer = ReplayBuffer(count, 2, gamma=0.5, device="cpu", seed=0)
    buffer.add(start, action, np.zeros(count), middle, no, no)
    buffer.add(middle, random.permutation(action), -((action[:, 0] - 1) ** 2), start, ~no, no)
    normalizer = Normalizer()
    normalizer.update(np.concatenate([start, middle]))

    agent = Agent(Options(hidden=32, learning_rate=1e-2, target_rate=0.2))
    agent.log_alpha.data.fill_(-5)
    for _ in range(300):
        agent.update(buffer.sample(128), normalizer)

    obs = normalizer.normalize(start[:2])
    values = agent.critics(torch.from_numpy(obs), torch.tensor([[-1.0], [1.0]])).mean(1)
    assert values.tolist() == pytest.approx([0.5 * -4, 0], abs=0.3)
    assert agent.actor.act(obs, explore=False)[0, 0] == pytest.approx(1, abs=0.4)
    assert normalizer.stats.count == 2 * count


@pytest.mark.slow
def test_a_run_records_demos_and_another_learns_from_them(tmp_path, monkeypatch):
    file = tmp_path / "new" / "demos.h5"
    returns = sac_demos.train(Options(record=file, **SHORT))
    demos = DemoBuffer(file, n_step=200, gamma=1.0, seed=0)
    batch = demos.sample(8000)
    assert (len(demos), demos.num_episodes) == (400, 2)
    whole_episodes = np.unique(batch["reward"][batch["steps"] == 200])
    assert whole_episodes.mean() == pytest.approx(returns[60], rel=1e-5)

    batches, update = [], Agent.update
    monkeypatch.setattr(Agent, "update", lambda *args: (batches.append(args[1]), update(*args)))
    sac_demos.train(Options(demos=file, demo_share=0.25, seed=1, **SHORT))
    recorded = set(batch["action"].ravel().tolist())
    counts = [sum(a in recorded for a in b["action"].ravel().tolist()) for b in batches]
    assert counts == [4] * 10


def test_earlier_demos_are_not_overwritten(tmp_path):
    (file := tmp_path / "demos.h5").write_text("earlier")
    with pytest.raises(FileExistsError, match="--record"):
        sac_demos.train(Options(record=file, **SHORT))
    assert file.read_text() == "earlier"
