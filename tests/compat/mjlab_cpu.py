"""The real mjlab, on the CPU, under all wrappers. `python -m checks.compat mjlab` runs these."""

import contextlib
import re
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal, assert_equal

import vecprep
from vecprep.augment import Flip
from vecprep.envs import to_rsl_rl
from vecprep.replay import ReplayBuffer, RolloutBuffer
from vecprep.wrappers import (
    AugmentObservation,
    ClipAction,
    ClipReward,
    FilterObservation,
    FlattenObservation,
    FrameStack,
    NormalizeObservation,
    NormalizeReward,
    RecordEpisodeStatistics,
    RecordTransitions,
)

COUNT, LENGTH, STEPS, GAMMA = 8, 5, 13, 0.5
DOCS = Path(__file__).parents[2] / "docs"


def picture(env):
    """Stand for a camera, which would take minutes to compile."""
    return env.episode_length_buf.view(-1, 1, 1, 1) + torch.arange(75.0).view(5, 5, 3)


def cartpole(auto_reset):
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.managers import ObservationGroupCfg, ObservationTermCfg
    from mjlab.tasks.registry import load_env_cfg

    cfg = load_env_cfg("Mjlab-Cartpole-Balance")
    cfg.scene.num_envs, cfg.auto_reset = COUNT, auto_reset
    cfg.episode_length_s = (LENGTH - 0.5) * cfg.decimation * cfg.sim.mujoco.timestep
    terms = {"front": ObservationTermCfg(func=picture)}
    cfg.observations["camera"] = ObservationGroupCfg(terms, concatenate_terms=False)
    return ManagerBasedRlEnv(cfg, device="cpu")


class History:
    """Each env's episodes, read from the simulator's own buffers."""

    def __init__(self, simulator):
        self.simulator, self.episodes, self.returns = simulator, [[] for _ in range(COUNT)], []
        self.running, self.transitions = np.zeros(COUNT), set()

    def started(self, envs):
        for env in envs:
            self.episodes[env].append([self.observation(env)])
            self.running[env] = 0

    def observation(self, env):
        return tuple(self.simulator.obs_buf["critic"][env].tolist())

    def stepped(self):
        self.running = GAMMA * self.running + self.simulator.reward_buf.numpy()
        self.returns += self.running.tolist()
        for env in range(COUNT):
            if self.simulator.reset_buf[env] and self.simulator.cfg.auto_reset:
                self.started([env])
            else:
                self.transitions.add((self.episodes[env][-1][-1], self.observation(env)))
                self.episodes[env][-1].append(self.observation(env))

    def stacks(self, env):
        return [
            pair for own in self.episodes[env] for pair in zip([own[0], *own], own, strict=False)
        ]


@pytest.mark.filterwarnings("error::UserWarning:vecprep", "error::UserWarning:tests.compat")
@pytest.mark.parametrize("auto_reset", [True, False])
def test_all_wrappers(auto_reset):
    simulator, replay = cartpole(auto_reset), ReplayBuffer(COUNT, 99, seed=0)
    envs = FrameStack(RecordTransitions(simulator, replay), 2)
    envs = AugmentObservation(envs, Flip(p=1.0), keys="camera")
    envs = NormalizeReward(NormalizeObservation(envs, keys=["actor", "critic"]), gamma=GAMMA)
    envs = RecordTransitions(envs, rollout := RolloutBuffer(COUNT, STEPS))
    assert_equal((envs.unwrapped, envs.device, envs.max_episode_length), (simulator, "cpu", LENGTH))

    history, normalizer = History(simulator), vecprep.normalizer_of(envs)
    envs.reset(seed=0)
    history.started(range(COUNT))
    resets = {
        1: ([3, 1], {"env_ids": torch.tensor([3, 1])}),
        2: ([6], {"options": {"reset_mask": np.arange(COUNT) == 6}}),
    }
    for step in range(STEPS):
        observations, _, _, truncated, _ = envs.step(torch.as_tensor(envs.action_space.sample()))
        history.stepped()
        latest = np.float32([history.stacks(env)[-1] for env in range(COUNT)])
        assert_allclose(normalizer.denormalize(observations)["critic"], latest, atol=1e-4)
        assert_array_equal(observations["camera"]["front"][:, -1], picture(simulator).flip(2))
        if not auto_reset and truncated.any():
            ended = truncated.nonzero()[:, 0]
            resets[step] = ended.tolist(), {"env_ids": ended}
        if step in resets:
            chosen, how = resets[step]
            lengths = simulator.episode_length_buf.clone().index_fill_(0, torch.tensor(chosen), 0)
            envs.reset(**how)
            history.started(chosen)
            assert_array_equal(simulator.episode_length_buf, lengths)
    with pytest.raises(ValueError, match="from 0 to 7"):
        envs.reset(env_ids=[COUNT])

    seen = np.float64([stack for env in range(COUNT) for stack in history.stacks(env)])
    stats, returns = normalizer.stats["critic"], envs.env.return_rms
    assert_equal((stats.count, returns.count), (len(seen), COUNT * STEPS))
    assert_allclose([stats.mean, stats.var], [seen.mean(0), seen.var(0)], rtol=1e-6, atol=1e-12)
    assert_allclose(returns.var, np.var(history.returns), rtol=1e-6)
    batch = replay.sample(4000)
    pairs = (map(tuple, batch[key]["critic"].tolist()) for key in ("obs", "next_obs"))
    assert_equal(set(zip(*pairs, strict=True)) ^ history.transitions, set())
    assert_equal([len(replay), int(rollout.mask.sum())], [len(history.transitions)] * 2)
    envs.close()


@pytest.mark.parametrize("on_device_path", [False, True])
@pytest.mark.parametrize("auto_reset", [True, False])
def test_returns_are_logged_raw(auto_reset, on_device_path):
    simulator = cartpole(auto_reset)
    envs = FlattenObservation(FilterObservation(ClipAction(simulator), ["actor", "camera"]))
    envs = RecordEpisodeStatistics(NormalizeReward(ClipReward(envs, -1e-3, 1e-3)))
    rewards, returns, logged = [[] for _ in range(COUNT)], [], []
    with vecprep.use_device_path() if on_device_path else contextlib.nullcontext():
        envs.reset(seed=0)
        for step in range(STEPS):
            observations, *_, info = envs.step(torch.as_tensor(envs.action_space.sample()))
            assert_array_equal(observations[:, -75:], picture(simulator).flatten(1))
            ended = simulator.reset_buf.nonzero()[:, 0].tolist()
            for own, reward in zip(rewards, simulator.reward_buf.tolist(), strict=True):
                own.append(reward)
            returns += [sum(rewards[env]) for env in ended]
            logged += info["episode"]["r"][info["_episode"]].tolist() if "episode" in info else []
            chosen = [3, 1] if step == 1 else [] if auto_reset else ended
            if chosen:
                envs.reset(env_ids=torch.tensor(chosen))
            for env in {*ended, *chosen}:
                rewards[env].clear()
    assert_allclose([logged, envs.return_queue], [returns] * 2, rtol=1e-12)
    assert_equal((list(envs.length_queue), min(returns) > 0.01), ([LENGTH] * 2 * COUNT, True))
    envs.close()


def run_recipe(page, heading):
    section = (DOCS / page).read_text().split(f"# {heading}\n")[1]
    code = re.search(r"```py\n(.*?)```", section, re.DOTALL)[1]
    for written, small in ('"cuda"', '"cpu"'), ("4096", str(COUNT)), ("(500)", "(2)"):
        code = code.replace(written, small)
    exec(code, namespace := {})
    return namespace


def test_the_manuals_recipe_trains_and_exports(tmp_path, monkeypatch):
    from onnx.reference import ReferenceEvaluator

    monkeypatch.chdir(tmp_path)
    names = run_recipe("trainers.md", "mjlab and Isaac Lab")
    ours, raw = names["runner"], names["env"].get_observations()
    normalizer = ours.alg.actor.obs_normalizer
    assert type(normalizer).__module__.startswith("vecprep")
    assert_equal(int(normalizer.count), COUNT * 2 * 32)
    ours.export_policy_to_jit("exported")
    ours.save("ours.pt")
    stock = type(ours)(names["env"], asdict(names["agent"]), device="cpu")
    stock.load("ours.pt")
    onnx = ReferenceEvaluator("exported/policy.onnx")
    with torch.no_grad():
        for served in (
            torch.jit.load("exported/policy.pt")(raw["actor"]),
            np.concatenate([onnx.run(None, {"obs": x[None].numpy()})[0] for x in raw["actor"]]),
            stock.get_inference_policy()(raw),
        ):
            assert_allclose(served, ours.get_inference_policy()(raw), rtol=0, atol=1e-5)
    stock.learn(1)
    stock.save("stock.pt")
    ours.load("stock.pt")
    ours.learn(1)
    assert_equal(int(normalizer.count), COUNT * 4 * 32)


def test_a_stack_trains_through_to_rsl_rl_and_not_through_mjlabs_adapter():
    from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_rl_cfg

    envs = run_recipe("simulators.md", "mjlab")["envs"]
    with pytest.raises(ValueError, match="to_rsl_rl"):
        RslRlVecEnvWrapper(envs)
    settings = asdict(load_rl_cfg("Mjlab-Cartpole-Balance"))
    MjlabOnPolicyRunner(to_rsl_rl(envs), settings).learn(1, init_at_random_ep_len=True)
    # A reset by the recipe, one by the adapter, and 32 steps.
    assert_equal(vecprep.normalizer_of(envs).stats["actor"].count, COUNT * 34)
