"""Every public object, and a use of it that gives plain data. Stored files name this module."""

import os
import tempfile
from functools import partial
from unittest import mock

import gymnasium as gym
import h5py
import numpy as np
import torch

import vecprep
from testing import subjects as saved
from testing.subjects import SAMPLES, Recipe
from tests.released import subclasses as mine
from vecprep import augment, nn, replay, schedules, wrappers

IMAGES = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)


class Pictures(gym.Env):
    """Shows one of the images at each step, and ends after three."""

    observation_space = gym.spaces.Box(0, 255, IMAGES.shape[1:], np.uint8)
    action_space = gym.spaces.Discrete(1)
    steps = 0

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return IMAGES[0], {}

    def step(self, action):
        self.steps += 1
        return IMAGES[self.steps], float(self.steps), self.steps == 3, False, {}


class Robot(gym.Env):
    """Has a camera and joints. Episodes of two steps terminate, and longer ones are truncated."""

    observation_space = gym.spaces.Dict(
        camera=gym.spaces.Box(0, 255, (4, 4, 3), np.uint8), joints=gym.spaces.Box(0, 99, (2,))
    )
    action_space = gym.spaces.Discrete(9)

    def __init__(self, length):
        self.length, self.steps, self.time = length, 0, length

    def observe(self):
        self.time += 1
        camera = IMAGES[self.time % len(IMAGES), :4, :4]
        return {"camera": camera, "joints": np.float32([self.steps, self.time])}

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        ends = self.steps == self.length
        return (
            self.observe(),
            float(self.time),
            ends and self.steps == 2,
            ends and self.steps > 2,
            {},
        )


class AsTensors(gym.vector.VectorWrapper):
    """Gives tensors, as a simulator does."""

    def reset(self, **options):
        obs, info = self.env.reset(**options)
        return {key: torch.tensor(leaf) for key, leaf in obs.items()}, info

    def step(self, actions):
        obs, *rest, info = self.env.step(actions)
        return (
            {key: torch.tensor(leaf) for key, leaf in obs.items()},
            *map(torch.tensor, rest),
            info,
        )


class Tagged(vecprep.Normalizer):
    """A user's subclass, with a constructor and an attribute of its own."""

    def __init__(self, tag):
        super().__init__(clip=2.0)
        self.tag = tag


def stack(mode):
    envs = gym.vector.SyncVectorEnv([Pictures] * 2, autoreset_mode=mode)
    envs = wrappers.RecordTransitions(envs, replay.ReplayBuffer(2, 6, n_step=2, seed=0))
    envs = wrappers.AugmentObservation(envs, augment.Crop(2), redraw="episode", seed=0)
    envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(envs, channel_axis=-1), gamma=0.5)
    envs.reset(seed=0)
    return envs


def play(envs):
    steps = [envs.step(np.zeros(2, int))[:4] for _ in range(3)]
    return steps, envs.env.env.env.buffer.sample(8)


def sharers():
    """Two stacks with the same statistics."""
    first, bare = stack("NextStep"), gym.vector.SyncVectorEnv([Pictures] * 2)
    second = wrappers.NormalizeObservation(bare, normalizer=first.env.normalizer)
    second = wrappers.NormalizeReward(second, normalizer=first.normalizer)
    second.reset(seed=0)
    return first, second


def play_both(stacks):
    return play(stacks[0]), stacks[1].step(np.zeros(2, int))[:4], stacks[1].return_rms.count


def two_robots(mode):
    return gym.vector.SyncVectorEnv([partial(Robot, 2), partial(Robot, 4)], autoreset_mode=mode)


def robots(wrap, mode="NextStep"):
    """Wrap two robots, and take a step. `drive` then stops just as the shorter episode ends."""
    envs = wrap(two_robots(mode))
    envs.reset(seed=0)
    envs.step(np.arange(2))
    return envs


def drive(envs):
    seen = []
    for _ in range(4):
        *step, info = envs.step(np.arange(2))
        seen += [step, [final for final in info.get("final_obs", ()) if final is not None]]
        ended = np.asarray(step[2] | step[3])
        if envs.metadata["autoreset_mode"] is gym.vector.AutoresetMode.DISABLED and ended.any():
            seen.append(envs.reset(options={"reset_mask": ended})[0])
    buffer = getattr(envs, "buffer", None)
    if isinstance(buffer, replay.RolloutBuffer):
        buffer.finish(lambda obs: obs["joints"][:, -1, 1], gamma=0.5)
        seen.append(list(buffer.minibatches(2)))
    elif buffer is not None:
        seen.append(buffer.sample(16))
    return seen


def all_wrappers(envs):
    envs = wrappers.AugmentObservation(envs, augment.Crop(1), redraw="episode", seed=0)
    envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(envs, keys="joints"), gamma=0.5)
    return wrappers.RecordTransitions(
        wrappers.FrameStack(envs, 2), replay.RolloutBuffer(2, 9, seed=0)
    )


def evaluating(envs):
    envs = wrappers.AugmentObservation(envs, augment.Crop(1, size=3), seed=0)
    envs = wrappers.NormalizeReward(wrappers.NormalizeObservation(envs, keys="joints"))
    envs.reset(seed=0)
    envs.step(np.arange(2))
    vecprep.set_training(envs, False)
    return envs


def recording(envs, cls=wrappers.RecordTransitions):
    return cls(envs, replay.ReplayBuffer(2, 6, n_step=2, seed=0))


def recording_stacks(envs):
    buffer = replay.PrioritizedReplayBuffer(2, 6, frame_stack={"camera": 2}, seed=0)
    stacks = wrappers.FrameStack(envs, 2, padding="zero", keys="camera")
    return wrappers.RecordTransitions(stacks, buffer, keys="camera")


def sb3():
    envs = vecprep.envs.to_sb3(robots(wrappers.NormalizeObservation, "SameStep"))
    envs.reset()
    return envs


def drive_sb3(envs):
    steps = [envs.step(np.arange(2)) for _ in range(3)]
    episodes = [info["episode"] for *_, infos in steps for info in infos if "episode" in info]
    return [step[:3] for step in steps], [(each["r"], each["l"]) for each in episodes]


def partly_frozen():
    normalizer = vecprep.Normalizer(2, update_first=False, dtype="float64")
    normalizer.update(SAMPLES)
    normalizer.freeze([1])
    return normalizer


def changed(make, change):
    return lambda: after(change, lambda made: made)(make())


def loaded(make):
    """Load statistics, which then tell what was loaded from what they learn later."""
    learned = changed(make, lambda made: made.update(SAMPLES * 5))
    return changed(make, lambda made: made.load_state_dict(learned().state_dict()))


def sync_and_learn(normalizer):
    """Sync in a world of one rank, which takes the steps that a larger one does."""
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"):
        torch.distributed.init_process_group(
            "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
        )
    try:
        normalizer.update(SAMPLES * 3)
        vecprep.sync(normalizer)
    finally:
        torch.distributed.destroy_process_group()
    return normalizer(SAMPLES), moments(normalizer.stats)


def skip_a_nan(normalizer):
    return normalizer(np.where(SAMPLES == 3, np.nan, SAMPLES)), normalizer.stats.feature_counts


def shared_normalizer():
    normalizer = vecprep.Normalizer(2)
    module = nn.Normalize.from_normalizer(normalizer).eval()
    return {"normalizer": normalizer, "stats": normalizer.stats, "module": module}


def use_shared(shared):
    shared["stats"].update(SAMPLES * 7)
    return shared["normalizer"](SAMPLES), shared["module"](torch.from_numpy(SAMPLES))


def thrice(*arguments):
    """Call often enough that an object takes whatever shortcut it has for a repeated step."""
    return lambda obj: [obj(*arguments) for _ in range(3)]


def add_steps(buffer, count=3):
    for step in range(count):
        ends = np.array([step == 1, False])
        buffer.add(
            SAMPLES + step, np.arange(2), SAMPLES[1] * step, SAMPLES + step + 1, ends, ends[::-1]
        )
    return buffer


def sample_both_ways(buffer):
    batch, sequences = buffer.sample(8), buffer.sample_sequences(4, 3)
    sequences.pop("first", None)  # which 0.2.0 did not give
    return batch, sequences, len(buffer)


def add_and_sample_both_ways(buffer):
    return sample_both_ways(add_steps(buffer))


def retune(buffer):
    buffer.n_step, buffer.gamma = buffer.n_step + 1, buffer.gamma / 2
    return add_and_sample_both_ways(buffer)


def deal(rollout):
    return rollout.advantages, rollout.returns, list(rollout.minibatches(2))


def finish(rollout):
    rollout.finish(lambda obs: obs[:, 0], gamma=0.5, lambda_=0.75)
    return deal(rollout)


def add_half(rollout):
    return finish(rollout) if add_steps(rollout, 2).full else None


def deal_and_refill(rollout):
    dealt = plain(deal(rollout)) if rollout.full else None
    rollout.clear()
    return dealt, finish(add_steps(rollout))


def fill_phases(buffer):
    return [saved.fill_phase(buffer) for _ in range(3)], buffer.phases, len(buffer)


def demos(**options):
    with tempfile.TemporaryDirectory() as folder:
        with h5py.File(f"{folder}/demos.hdf5", "w") as file:
            for index in range(2):
                steps = np.arange(8, dtype=np.float32).reshape(4, 2) + 10 * index
                file[f"traj_{index}/obs"], file[f"traj_{index}/actions"] = steps, np.arange(3)
                file[f"traj_{index}/rewards"] = steps[1:, 0]
                file[f"traj_{index}/terminated"] = [False, False, index == 0]
                file[f"traj_{index}/truncated"] = [False, False, index == 1]
        return replay.DemoBuffer(f"{folder}/demos.hdf5", seed=0, progress=False, **options)


def mix(buffers):
    return replay.mix([add_steps(buffers["replay"]), buffers["demos"]], [1, 2], 9)


def itself(result):
    return result


def on_the_device_path(use):
    def used(obj):
        with vecprep.use_device_path():
            return use(obj)

    return used


def curve(schedule):
    return Recipe(lambda: schedule, lambda curve: [curve(step) for step in (0, 3, 7, 99)])


TRANSFORMS = {
    "crop": partial(augment.Crop, 2, size=(6, 7), fill="edge"),
    "translate": partial(augment.Translate, 11),
    "cutout": partial(augment.Cutout, 2, 5),
    "black_cutout": partial(augment.Cutout, 2, 5, color=0),
    "flip": partial(augment.Flip, 0.6),
    "rotate": augment.Rotate90,
    "grayscale": partial(augment.Grayscale, 0.6, channel_axis=-1),
    "jitter": partial(augment.ColorJitter, 0.3, hue=0.2),
    "conv": augment.RandomConv,
    "identity": augment.Identity,
    "compose": lambda seed: augment.Compose(
        augment.Crop(2),
        augment.OneOf(augment.Flip(), augment.Cutout(1, 4), augment.Identity(), weights=[1, 2, 1]),
        seed=seed,
    ),
    "intensity": partial(augment.Intensity, 0.2),
    "one_of": partial(augment.OneOf, augment.Rotate90(), augment.Grayscale(1.0), weights=[2, 1]),
    "seeded_parts": lambda seed: augment.Compose(augment.Crop(1, seed=seed), augment.Flip()),
    "function": partial(augment.Compose, mine.upside_down, augment.Cutout(1, 3, color=(1, 2, 3))),
    "numpy_transform": partial(mine.Darken, 4),
    "torch_transform": mine.TopRows,
    "crop_subclass": partial(mine.InvertedCrop, 2),
    "custom_parts": partial(augment.Compose, mine.Darken(3), mine.TopRows(), augment.Flip()),
}
MODES = {"next_step": "NextStep", "same_step": "SameStep", "disabled": "Disabled"}
IN_EACH_MODE = {
    "observations": partial(wrappers.NormalizeObservation, clip=3.0, channel_axis=-1),
    "rewards": partial(wrappers.NormalizeReward, gamma=0.5),
    "augmented": lambda envs: wrappers.AugmentObservation(
        envs, augment.Crop(1), redraw="episode", seed=0
    ),
    "frames": partial(wrappers.FrameStack, size=3),
    "recorder": recording,
    "stack_recorder": recording_stacks,
    "all_wrappers": all_wrappers,
}
WRAPPERS = {
    "tensor_wrappers": lambda envs: all_wrappers(AsTensors(envs)),
    "evaluating": evaluating,
    "redrawing": partial(wrappers.AugmentObservation, transform=mine.Darken(4), keys="camera"),
    "wrapper_subclass": mine.CountingRewards,
    "whole_observations_wrapper": mine.WholeNormalizeObservation,
    "whole_rewards_wrapper": mine.WholeNormalizeReward,
    "whole_frames_wrapper": partial(mine.WholeFrameStack, size=3),
    "whole_recording_wrapper": partial(recording, cls=mine.WholeRecordTransitions),
}


def transform(make):
    return Recipe(lambda: make(seed=3), lambda made: (dict(made.sample(IMAGES)), made(IMAGES)))


def after(change, read):
    return lambda obj: (change(obj), read(obj))[1]


def moments(stats):
    return stats.mean, stats.var, stats.count


READS = {
    "moments": moments,
    "values": lambda values: values.normalize(SAMPLES),
    "discount": lambda discount: discount.gamma,
    "popart": lambda head: (head(torch.ones(1, 2)), moments(head.stats)),
}
# They name their own module's env, are covered below, or are newer than the last release.
NOT_STORED = ("stack", "logged", "recorder", "frames", "transform", "scaler")
learn = after(lambda stats: stats.update(SAMPLES), moments)
TENSOR = torch.from_numpy(SAMPLES)
STEP = SAMPLES[1], np.array([False, True])
# These are stored before any use. 0.2.0 cannot pickle and load the `Whole` ones after it.
UNUSED = {
    "shapeless_normalizer": Recipe(vecprep.Normalizer, thrice(SAMPLES)),
    "empty_replay": Recipe(partial(replay.ReplayBuffer, 2, 8, seed=0), add_and_sample_both_ways),
    "whole_crop": transform(partial(mine.WholeCrop, 2)),
    "whole_compose": transform(partial(mine.WholeCompose, augment.Crop(2), augment.Flip())),
    "whole_custom": transform(partial(mine.WholeDarken, 4)),
    "whole_replay": Recipe(partial(mine.WholeReplayBuffer, 2, 8, seed=0), add_and_sample_both_ways),
    "whole_prioritised": Recipe(
        partial(mine.WholePrioritizedReplayBuffer, 2, 8, seed=0), saved.prioritise
    ),
    "whole_rollout": Recipe(partial(mine.WholeRolloutBuffer, 2, 3, seed=0), deal_and_refill),
    "whole_phasic": Recipe(partial(mine.WholePhasicBuffer, 2, seed=0), fill_phases),
    "whole_augmenting_wrapper": Recipe(
        lambda: mine.WholeAugmentObservation(two_robots("NextStep"), augment.Crop(1), seed=0),
        after(lambda envs: envs.reset(seed=0), drive),
    ),
}
RECIPES = {
    **UNUSED,
    **{n: p for n, p in saved.RECIPES.items() if n not in NOT_STORED},
    **{n: Recipe(saved.RECIPES[n].make, after(saved.RECIPES[n].use, r)) for n, r in READS.items()},
    **{name: transform(make) for name, make in TRANSFORMS.items()},
    "next_step_stack": Recipe(partial(stack, "NextStep"), play),
    "same_step_stack": Recipe(partial(stack, "SameStep"), play),
    "sharers": Recipe(sharers, play_both),
    "subclass": Recipe(lambda: Tagged("mine"), lambda tagged: (tagged(SAMPLES), tagged.tag)),
    "partly_frozen": Recipe(partly_frozen, lambda normalizer: normalizer(SAMPLES * 3)),
    "per_env_rewards": Recipe(
        lambda: vecprep.RewardNormalizer(2, per_env=True),
        lambda scaler: scaler.rollout(SAMPLES, SAMPLES == 1),
    ),
    "device_normalizer": Recipe(
        vecprep.Normalizer, on_the_device_path(lambda made: made(torch.from_numpy(SAMPLES)))
    ),
    "tensor_replay": Recipe(
        lambda: replay.ReplayBuffer(2, 8, device="cpu", seed=0), saved.add_and_sample
    ),
    "model": Recipe(
        lambda: torch.nn.Sequential(nn.Normalize(2), torch.nn.Tanh()),
        lambda model: model(torch.from_numpy(SAMPLES)),
    ),
    "params": Recipe(
        lambda: augment.Crop(2, seed=0).sample(IMAGES),
        lambda params: (augment.Crop(2).apply(IMAGES, params), params.image_size),
    ),
    "report": Recipe(lambda: partly_frozen().report(SAMPLES * 9), str),
    "constant": curve(schedules.Constant(2.0)),
    "linear": curve(schedules.Linear(1.0, 0.5, 10)),
    "cosine": curve(schedules.Cosine(1.0, 0.5, 10)),
    "exponential": curve(schedules.Exponential(1.0, 0.5, 10)),
    "piecewise": curve(schedules.Piecewise([(0, 1.0), (5, 3.0)], interpolate=False)),
    "delayed": curve(schedules.Linear(1.0, 0.5, 10, begin=2)),
    "interpolated": curve(schedules.Piecewise({0: 1.0, 5: 3.0})),
    "bounded_discount": Recipe(
        partial(
            schedules.AdaptiveDiscount,
            0.5,
            momentum=0.25,
            horizon_multiplier=3,
            bounds=(0.25, 0.95),
        ),
        lambda discount: discount.update(10),
    ),
    # Statistics
    "decaying_moments": Recipe(
        partial(vecprep.RunningMeanStd, 2, decay=0.9, decay_per="sample"), learn
    ),
    "loaded_moments": Recipe(loaded(partial(vecprep.RunningMeanStd, 2)), learn),
    "loaded_normalizer": Recipe(loaded(partial(vecprep.Normalizer, decay=0.5)), sync_and_learn),
    "synced_normalizer": Recipe(partial(vecprep.Normalizer, decay=0.5), sync_and_learn),
    "nested_normalizer": Recipe(
        vecprep.Normalizer, thrice({"a": SAMPLES, "b": (SAMPLES[0], SAMPLES)})
    ),
    "pixel_normalizer": Recipe(
        partial(
            vecprep.Normalizer,
            channel_axis=-1,
            center=False,
            clip=None,
            epsilon=9.0,
            epsilon_mode="std",
        ),
        thrice(IMAGES[:2, :3]),
    ),
    "frozen_normalizer": Recipe(
        changed(partly_frozen, vecprep.Normalizer.freeze), thrice(SAMPLES * 3)
    ),
    "skipping_normalizer": Recipe(partial(vecprep.Normalizer, on_nonfinite="ignore"), skip_a_nan),
    "shared_normalizer": Recipe(shared_normalizer, use_shared),
    "vector_rewards": Recipe(
        partial(vecprep.RewardNormalizer, 2, clip=2.0, reset_on_done=False, dtype="float64"),
        thrice(SAMPLES, STEP[1]),
    ),
    "frozen_rewards": Recipe(
        partial(vecprep.RewardNormalizer, 2),
        lambda scaler: (scaler(*STEP), scaler.freeze(), scaler.returns),
    ),
    "floored_values": Recipe(
        partial(vecprep.ValueNormalizer, 2, decay=0.5, min_var=4.0, dtype="float64"),
        after(saved.RECIPES["values"].use, READS["values"]),
    ),
    # Modules
    "nested_module": Recipe(
        lambda: nn.Normalize({"a": (2,), "b": (2,)}, decay=0.5),
        thrice({"a": TENSOR, "b": TENSOR * 2}),
    ),
    "evaluating_module": Recipe(
        lambda: nn.Normalize.from_normalizer(partly_frozen()).eval(), thrice(TENSOR * 3)
    ),
    "module_subclass": Recipe(lambda: mine.ShiftedNormalize(3.0), thrice(TENSOR)),
    # Buffers
    "plain_replay": Recipe(partial(replay.ReplayBuffer, 2, 16, seed=0), add_and_sample_both_ways),
    "wrapped_replay": Recipe(partial(replay.ReplayBuffer, 2, 2, seed=0), add_and_sample_both_ways),
    "retuned_replay": Recipe(partial(replay.ReplayBuffer, 2, 8, seed=0), retune),
    "tensor_stacks": Recipe(
        partial(replay.ReplayBuffer, 2, 8, frame_stack=2, device="cpu", seed=0), saved.add_stacks
    ),
    "tensor_priorities": Recipe(
        partial(replay.PrioritizedReplayBuffer, 2, 8, n_step=2, epsilon=0.5, device="cpu", seed=0),
        lambda buffer: (
            buffer.update_priorities(
                (batch := saved.add_and_sample(buffer))["index"], batch["reward"]
            ),
            sample_both_ways(buffer),
        ),
    ),
    "replay_subclass": Recipe(partial(mine.DoublingReplay, 2), add_and_sample_both_ways),
    "half_rollout": Recipe(partial(replay.RolloutBuffer, 2, 4, seed=0), add_half),
    "finished_rollout": Recipe(partial(replay.RolloutBuffer, 2, 3, seed=0), deal_and_refill),
    "half_tensor_rollout": Recipe(
        partial(replay.RolloutBuffer, 2, 4, device="cpu", seed=0), add_half
    ),
    "finished_tensor_rollout": Recipe(
        partial(replay.RolloutBuffer, 2, 3, device="cpu", seed=0), deal_and_refill
    ),
    "cooling_phasic": Recipe(
        partial(replay.PhasicBuffer, 2, cooldown=2, max_phases=2, device="cpu", seed=0), fill_phases
    ),
    "tensor_demos": Recipe(partial(demos, n_step=2, device="cpu"), sample_both_ways),
    "mix": Recipe(lambda: {"replay": replay.ReplayBuffer(2, 8, seed=1), "demos": demos()}, mix),
    # Wrappers
    **{
        f"{prefix}_{name}": Recipe(partial(robots, wrap, mode), drive)
        for prefix, mode in MODES.items()
        for name, wrap in IN_EACH_MODE.items()
    },
    **{name: Recipe(partial(robots, wrap), drive) for name, wrap in WRAPPERS.items()},
    "sb3": Recipe(sb3, drive_sb3),
    # Results
    "samples": Recipe(lambda: add_and_sample_both_ways(replay.ReplayBuffer(2, 8, seed=0)), itself),
    "prioritised_samples": Recipe(
        lambda: add_and_sample_both_ways(replay.PrioritizedReplayBuffer(2, 8, seed=0)), itself
    ),
    "minibatches": Recipe(lambda: deal_and_refill(replay.RolloutBuffer(2, 3, seed=0)), itself),
    "health": Recipe(lambda: partly_frozen().report(SAMPLES * 9)[""], str),
    "param": Recipe(
        lambda: augment.Param("top", 0, 3, "int64", minus="side"), lambda p: (p.high, p.minus)
    ),
    "nested_params": Recipe(
        lambda: augment.Flip(seed=0).sample({"camera": torch.from_numpy(IMAGES)}),
        lambda params: augment.Flip().apply({"camera": IMAGES}, params),
    ),
    # Subclasses that pickle all their attributes; UNUSED and WRAPPERS have more.
    "whole_moments": Recipe(partial(mine.WholeRunningMeanStd, 2), learn),
    "whole_normalizer": Recipe(mine.WholeNormalizer, thrice(SAMPLES)),
    "whole_nested_normalizer": Recipe(
        mine.WholeNormalizer, thrice({"a": SAMPLES, "b": SAMPLES[0]})
    ),
    "whole_rewards": Recipe(partial(mine.WholeRewardNormalizer, 2), thrice(*STEP)),
    "whole_values": Recipe(
        partial(mine.WholeValueNormalizer, 2), after(saved.RECIPES["values"].use, READS["values"])
    ),
    "whole_discount": Recipe(mine.WholeAdaptiveDiscount, lambda discount: discount.update(10)),
}


def begin(name):
    """Return an object as it is when it is stored, and the results that it has given by then."""
    made = RECIPES[name].make()
    return made, plain([] if name in UNUSED else RECIPES[name].use(made))


def holder(made):
    """Return an object in a form that `vecprep.save` takes."""
    return {str(i): each for i, each in enumerate(made)} if type(made) is tuple else made


def use_after(name, load):
    """Load a state into a new object, reset its envs as the docs ask, and use it."""
    load(held := holder(made := RECIPES[name].make()))
    for each in held.values() if type(held) is dict else [held]:
        if hasattr(each, "step"):
            each.reset()
    return plain(RECIPES[name].use(made))


def plain(result):
    """Return a result as dicts and lists of arrays, which any release can unpickle."""
    if isinstance(result, dict):
        return {key: plain(child) for key, child in result.items()}
    if isinstance(result, list | tuple):
        return [plain(child) for child in result]
    return result.numpy(force=True) if torch.is_tensor(result) else np.array(result)
