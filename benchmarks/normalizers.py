"""Observation normalisation: a whole wrapper step, and the torch module."""

from functools import partial

import gymnasium as gym
import numpy as np
import torch
from gymnasium.wrappers.utils import RunningMeanStd as GymnasiumStats

import vecprep
from testing.free_env import FreeEnv
from testing.timing import Call, Contest, Row, peak_bytes
from vecprep._arrays import tree
from vecprep.wrappers import NormalizeObservation

FRAME = (64, 64, 3)


def floats(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def frames(count: int, shape: tuple[int, ...] = FRAME) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)


def stepper(env) -> Call:
    env.reset()
    return partial(env.step, None)


def copier(batch) -> Call:
    """Return the floor: each value read once and written once as float32."""
    leaves = list(tree.flatten(batch).values())
    return lambda: [leaf.astype(np.float32) for leaf in leaves]


def sb3_stepper(env: FreeEnv, **options) -> Call:
    from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecNormalize

    observations, rewards, dones, _, info = env.result
    infos = [{} for _ in dones]

    class FreeVecEnv(DummyVecEnv):
        def __init__(self) -> None:
            spaces = env.single_observation_space, env.single_action_space
            VecEnv.__init__(self, env.num_envs, *spaces)

        def get_attr(self, attr_name, indices=None):
            return [None] * env.num_envs

        def reset(self):
            return observations

        def step_async(self, actions) -> None:
            pass

        def step_wait(self):
            for index in ended:  # VecNormalize overwrites these
                infos[index]["terminal_observation"] = info["final_obs"][index]
            return observations, rewards, dones, infos

    ended = np.flatnonzero(dones).tolist()
    return stepper(VecNormalize(FreeVecEnv(), **options))


def observations(make, *, ending: int = 0, learning: bool = True, **options) -> Contest:
    batch = make()
    ours = NormalizeObservation(FreeEnv(batch, ending), **options)
    ours.normalizer.update(batch)  # one that does not learn needs statistics
    ours.update_running_mean = learning
    peers = {"SB3": sb3_stepper(FreeEnv(batch, ending), norm_reward=False, training=learning)}
    if not ending and not isinstance(batch, dict):  # Gymnasium's takes neither
        theirs = gym.wrappers.vector.NormalizeObservation(FreeEnv(batch))
        theirs.update_running_mean = learning
        peers["Gymnasium"] = stepper(theirs)
    if "channel_axis" in options:
        peers["NumPy"] = numpy_by_channel(batch, options["channel_axis"])
    return Contest(stepper(ours), peers, copier(batch))


def numpy_by_channel(batch: np.ndarray, channel_axis: int) -> Call:
    """No peer's wrapper keeps statistics by channel, so this is what their users write."""
    axes = tuple(axis for axis in range(4) if axis != channel_axis % 4)
    stats = GymnasiumStats(shape=batch.mean(axes, keepdims=True).shape, dtype=np.float32)

    def step():
        values = batch.astype(np.float32)
        moments = values.mean(axes, keepdims=True), values.var(axes, keepdims=True)
        stats.update_from_moments(*moments, len(batch))
        return (values - stats.mean) / np.sqrt(stats.var + 1e-8)

    return step


def bare(rows: int, width: int) -> Contest:
    """The peer takes and gives flat float64, and neither clips nor leaves out NaN."""
    from rlox import RunningStatsVec

    batch, theirs = floats(rows, width).astype(np.float64), RunningStatsVec(width)
    flat, ours = batch.ravel(), vecprep.Normalizer(width)

    def step():
        theirs.batch_update(flat, rows)
        return theirs.normalize_batch(flat, rows)

    return Contest(lambda: ours(batch), {"rlox": step}, copier(batch))


def with_argument(name: str) -> Contest:
    """The floor is the same call without that argument."""
    batch, normalizer = floats(64, 376), vecprep.Normalizer(376)
    value = np.arange(64) % 5 > 0 if name == "mask" else np.empty_like(batch)
    return Contest(partial(normalizer, batch, **{name: value}), {}, partial(normalizer, batch))


def tensor_observations(shape: tuple[int, int], device: str) -> Contest:
    batch = floats(*shape)
    tensor = torch.from_numpy(batch).to(device)
    peers = torch_peers(tensor)
    if device == "cpu":
        theirs = gym.wrappers.vector.NormalizeObservation(FreeEnv(batch))
        peers["Gymnasium"] = stepper(gym.wrappers.vector.NumpyToTorch(theirs))
    return Contest(stepper(NormalizeObservation(FreeEnv(tensor))), peers, tensor.clone)


def torch_peers(batch: torch.Tensor) -> dict[str, Call]:
    from rsl_rl.modules import EmpiricalNormalization
    from tensordict import TensorDict
    from torchrl.envs.transforms import VecNormV2

    rsl_rl = EmpiricalNormalization(batch.shape[1]).to(batch.device)
    torchrl = VecNormV2(["observation"], ["normalized"], reduce_batch_dims=True)
    step = TensorDict(observation=batch, batch_size=len(batch))
    return {
        "rsl_rl": lambda: (rsl_rl.update(batch), rsl_rl(batch)),
        "TorchRL": lambda: torchrl._step(step, step),  # noqa: SLF001
    }


def module(shape: tuple[int, int], device: str) -> Contest:
    from vecprep.nn import Normalize

    batch = torch.from_numpy(floats(*shape)).to(device)
    return Contest(partial(Normalize(shape[1]).to(device), batch), torch_peers(batch), batch.clone)


def in_trainer(trainer: str, device: str) -> Contest:
    """Learn from a batch and normalise it, by the calls that the trainer makes."""
    from rl_games.algos_torch.running_mean_std import RunningMeanStd
    from rsl_rl.modules import EmpiricalNormalization
    from skrl.resources.preprocessors.torch import RunningStandardScaler

    from vecprep.nn import SkrlScaler, replace_normalizers

    batch = torch.from_numpy(floats(4096, 235)).to(device)
    if trainer == "skrl":
        ours, theirs = SkrlScaler(235, device), RunningStandardScaler(235, device=device)
    else:
        is_rsl_rl = trainer == "rsl_rl"
        own = EmpiricalNormalization(235) if is_rsl_rl else torch.jit.script(RunningMeanStd((235,)))
        replace_normalizers(model := torch.nn.Sequential(theirs := own.to(device)))
        ours = model[0]
    call = {
        "rsl_rl": lambda module: (module.update(batch), module(batch)),
        "rl_games": lambda module: module(batch),
        "skrl": lambda module: module(batch, train=True),
    }[trainer]
    return Contest(partial(call, ours), {trainer: partial(call, theirs)}, batch.clone)


def rows(device: str) -> list[Row]:
    on_tensors = [
        Row(f"{name}, {shape[0]} x {shape[1]}", partial(build, shape, device))
        for name, build in [
            ("observations as tensors", tensor_observations),
            ("nn.Normalize", module),
        ]
        for shape in [(64, 376), (4096, 235)]
    ]
    on_tensors += [
        Row(f"inside {trainer}, 4096 x 235", partial(in_trainer, trainer, device))
        for trainer in ("rsl_rl", "rl_games", "skrl")
    ]
    if device != "cpu":
        return on_tensors

    def row(name, make, threads=1, **options) -> Row:
        build = partial(observations, make, **options)
        return Row(f"observations, {name}", build, threads=threads)

    return [
        row("8 x 17", lambda: floats(8, 17)),
        row("64 x 376", lambda: floats(64, 376)),
        row("4096 x 235", lambda: floats(4096, 235)),
        row("64 frames", lambda: frames(64)),
        row("640 x 376", lambda: floats(640, 376)),
        row("40960 x 235", lambda: floats(40960, 235)),
        row("640 frames", lambda: frames(640)),
        row("4096 x 235, two threads", lambda: floats(4096, 235), threads=2),
        row("640 frames, two threads", lambda: frames(640), threads=2),
        row("64 frames by channel, last", lambda: frames(64), channel_axis=-1),
        row("64 frames by channel, first", lambda: frames(64, (3, 64, 64)), channel_axis=1),
        row("Dict of 8 x 17 and 8 x 6", lambda: {"a": floats(8, 17), "b": floats(8, 6)}),
        row("Dict of 64 frames and 64 x 17", lambda: {"a": frames(64), "b": floats(64, 17)}),
        row("64 x 376, SAME_STEP, 4 end", lambda: floats(64, 376), ending=4),
        row("4096 x 235, SAME_STEP, 40 end", lambda: floats(4096, 235), ending=40),
        row("64 x 376, frozen", lambda: floats(64, 376), learning=False),
        Row("bare Normalizer, 8 x 17", partial(bare, 8, 17)),
        Row("bare Normalizer, 64 x 376", partial(bare, 64, 376)),
        *(
            Row(
                f"bare Normalizer, 64 x 376, {name}= (floor: without)", partial(with_argument, name)
            )
            for name in ("mask", "out")
        ),
        *on_tensors,
    ]


def memory() -> dict[str, float]:
    """Return the peak allocation of a call, over the size of its output."""
    ratios = {}
    for name, batch in [
        ("4096 x 235", floats(4096, 235)),
        ("40960 x 235", floats(40960, 235)),
        ("64 frames", frames(64)),
        ("640 frames", frames(640)),
    ]:
        peak = peak_bytes(partial(vecprep.Normalizer(), batch))
        ratios[f"Normalizer on {name}, over its output"] = peak / (4 * batch.size)
    return ratios
