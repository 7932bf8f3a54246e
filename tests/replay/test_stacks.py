import numpy as np
import pytest
import torch

import vecprep
from testing.paths import TENSORS
from testing.scripted_env import Simulator
from tests.replay.reference import windows_in
from tests.wrappers.test_record_transitions import diaries, run
from vecprep.replay import ReplayBuffer, mix
from vecprep.wrappers import FrameStack, RecordTransitions

NO = np.zeros(1, bool)


def film(length, shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(1, 256, (length, *shape)).astype(dtype)


def stack_at(frames, t, count, axis):
    """Return a batch of one: the frames from t on, joined along an axis of the batch."""
    return np.concatenate(frames[t : t + count, None], axis)


def play(buffer, path, frames, count, axis=1, ends=(), first=0):
    """Add a film whose first `count` frames are the first stack; the action is the time."""
    for t in range(len(frames) - count):
        obs, next_obs = (path.put(stack_at(frames, at, count, axis)) for at in (t, t + 1))
        buffer.add(obs, [first + t], [1.0], next_obs, [t in ends], NO)


@pytest.mark.parametrize(
    ("shape", "count", "axis", "dtype"),
    [
        ((1, 6, 5), 4, 1, np.uint8),  # ale-py and EnvPool
        ((3, 6, 5), 3, 1, np.uint8),  # DrQ
        ((6, 5, 1), 4, -1, np.uint8),
        ((6, 5, 3), 3, 3, np.uint8),
        ((7,), 2, 1, np.float32),
        ((2, 5, 2), 2, -2, np.float16),
        ((6, 5), 1, 1, np.uint8),
        ((0, 2), 2, 2, np.uint8),
    ],
)
def test_stacks_come_out_as_they_went_in_and_overwritten_ones_never(
    path, shape, count, axis, dtype
):
    frames, options = film(20 + count, shape, dtype), {"frame_stack": count, "stack_axis": axis}
    buffer = ReplayBuffer(1, 6, n_step=2, device=path.device, seed=0, **options)
    play(buffer, path, frames, count, axis)
    batch = path.get(buffer.sample(200))
    assert set(batch["action"]) == set(range(14, 20))
    for key, times in (("obs", batch["action"]), ("next_obs", batch["action"] + batch["steps"])):
        expected = np.concatenate([stack_at(frames, t, count, axis) for t in times])
        np.testing.assert_array_equal(batch[key], expected, strict=True)
        assert batch[key].flags.c_contiguous


@pytest.mark.parametrize("padding", ["zeros", "repeats", "last life"])
def test_any_padding_and_episodes_shorter_than_the_stack(path, padding):
    buffer, added = ReplayBuffer(1, 50, frame_stack=4, device=path.device, seed=0), []
    frames, last = film(9, (1, 2)), np.zeros((3, 1, 2), np.uint8)
    for own in np.split(frames, [2, 5]):
        before = {"zeros": 0 * last, "repeats": own[:1].repeat(3, 0), "last life": last}[padding]
        whole = np.concatenate([before, own])
        play(buffer, path, whole, 4, ends=[len(own) - 2], first=len(added))
        added += [whole[t : t + 5, 0] for t in range(len(own) - 1)]
        last = whole[-3:]
    batch = path.get(buffer.sample(200))
    assert len(buffer) == len(set(batch["action"])) == 6
    np.testing.assert_array_equal(batch["obs"], np.array(added)[batch["action"], :4])
    np.testing.assert_array_equal(batch["next_obs"], np.array(added)[batch["action"], 1:])


@pytest.mark.parametrize("steps", [0, 3])
def test_a_stack_that_has_not_moved_on_is_refused(path, steps):
    buffer = ReplayBuffer(1, 9, frame_stack={"camera": 2}, device=path.device)
    stacks = [{"camera": np.array([[t, t + 1]]), "arm": np.ones((1, 3))} for t in range(6)]
    for t in range(steps):
        buffer.add(stacks[t], [0], [0], stacks[t + 1], NO, NO)
    before = buffer.state_dict()
    with pytest.raises(ValueError, match=r"under key 'camera' must be obs moved on by one frame"):
        buffer.add(stacks[steps], [0], [0], stacks[steps + 2], NO, NO)
    assert buffer.state_dict() == before
    buffer.add(stacks[steps], [0], [0], stacks[steps + 2], NO, NO, mask=NO)
    assert len(buffer) == steps


@pytest.mark.parametrize("fused", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_device_leaves_out_a_stack_that_it_cannot_refuse(fused):
    device = "cuda" if fused and torch.cuda.is_available() else "cpu"
    buffer = ReplayBuffer(1, 9, n_step=3, frame_stack=2, device=device, seed=0)
    with vecprep.use_device_path(fused=fused):
        for t, jump in enumerate([1, 2, 1]):
            obs = torch.tensor([[t, t + 1]], device=device)
            buffer.add(obs, [t], [1.0], obs + jump, NO, NO)
            if jump == 2:
                with pytest.raises(ValueError, match=r"earlier call.*moved on by one frame"):
                    len(buffer)
        assert len(buffer) == 2
        batch = {key: value.cpu() for key, value in buffer.sample(50).items()}
    assert {(w.obs, w.steps) for w in windows_in(batch)} == {(0, 1), (2, 1)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"frame_stack": 4},
            r"'camera' has shape \(env, 9, 4\), whose axis 1 does not divide into 4",
        ),
        ({"frame_stack": 3}, r"'speed' has shape \(env\).*by key"),
        ({"frame_stack": {"camera": 3}, "stack_axis": -3}, "axis -3 does not divide"),
        ({"frame_stack": {"kamera": 3}}, "no entry has the key 'kamera'"),
        ({"frame_stack": {}}, "at least one entry"),
        ({"frame_stack": 0}, "frame_stack must be at least 1"),
        ({"frame_stack": True}, "frame_stack must be an integer"),
        ({"frame_stack": 3, "stack_axis": 0}, "that of the envs"),
        ({"stack_axis": -1}, "without frame_stack"),
    ],
)
def test_bad_options(options, message):
    obs = {"camera": np.zeros((1, 9, 4), np.uint8), "speed": np.zeros(1)}
    with pytest.raises((TypeError, ValueError), match=message):
        ReplayBuffer(1, 9, **options).add(obs, [0], [0], obs, NO, NO)


def test_a_state_loads_only_under_its_own_stacking(path):
    options = [{}, {"frame_stack": 2}, {"frame_stack": 4}, {"frame_stack": 2, "stack_axis": 2}]
    buffers = [ReplayBuffer(1, 9, device=path.device, **each) for each in options]
    for buffer in buffers:
        buffer.add(np.ones((1, 4, 2)), [0], [0], np.ones((1, 4, 2)), NO, NO)
    for buffer in buffers:
        for other in set(buffers) - {buffer}:
            with pytest.raises(ValueError, match=r"saved with (frame_stack|stack_axis)="):
                buffer.load_state_dict(other.state_dict())
    assert "obs" not in buffers[1].state_dict()  # which the first release would read
    assert mix(buffers, [1] * 4, 8)["obs"].shape == (8, 4, 2)


def ale(mode):
    from ale_py.vector_env import AtariVectorEnv

    options = {"episodic_life": True, "max_num_frames_per_episode": 400, "num_threads": 1}
    return AtariVectorEnv("breakout", 2, autoreset_mode=mode, **options)


def envpool_atari(_):
    import envpool

    return envpool.make_gymnasium("Breakout-v5", num_envs=2, episodic_life=True, num_threads=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "mode"), [(ale, "NextStep"), (ale, "SameStep"), (envpool_atari, "NextStep")]
)
def test_real_atari(make, mode):
    stacked, whole = (
        ReplayBuffer(2, 999, n_step=3, frame_stack=4, seed=0),
        ReplayBuffer(2, 999, n_step=3, seed=0),
    )
    envs = RecordTransitions(RecordTransitions(make(mode), whole, autoreset_mode=mode), stacked)
    shown, random, ends = (
        {envs.reset()[0][env].tobytes() for env in range(2)},
        np.random.default_rng(0),
        0,
    )
    for _ in range(250):
        obs, _, terminated, truncated, info = envs.step(random.integers(4, size=2))
        shown |= {stack.tobytes() for stack in (*obs, *info.get("final_obs", ()))}
        ends += (terminated | truncated).sum()
    envs.close()
    batch = stacked.sample(600)
    np.testing.assert_equal(batch, whole.sample(600))
    assert ends > 5
    assert sum(stack.tobytes() in shown for stack in batch["next_obs"]) == 600
    sizes = [
        len(each.state_dict()[key]["leaves"][0]["values"]["__array__"])
        for each, key in ((stacked, "frames"), (whole, "obs"))
    ]
    assert sizes[0] < 0.3 * sizes[1]


@pytest.mark.parametrize("padding", ["reset", "zero"])
@pytest.mark.parametrize("kind", ["NextStep", "SameStep", "Disabled", "no final observations"])
def test_under_frame_stack(path, kind, padding):
    blind = kind.startswith("no")
    envs = diaries([[(2, True), (5, False)], [(1, True), (4, True)]], "SameStep" if blind else kind)
    envs = FrameStack(Simulator(envs, TENSORS, None) if blind else envs, 3, padding=padding)
    buffers = [ReplayBuffer(2, 99, device=path.device, seed=0, frame_stack=n) for n in (None, 3)]
    envs = RecordTransitions(RecordTransitions(envs, buffers[0]), buffers[1])
    envs.reset()
    run(envs, [[], [], [], [0], [], [], [], [], [], []])
    whole, stacked = (path.get(buffer.sample(300)) for buffer in buffers)
    if blind:  # a termination repeats its newest frame, and not its whole stack
        ends = whole["terminated"]
        whole["next_obs"][ends] = whole["obs"][ends][:, [1, 2, 2]]
    np.testing.assert_equal(stacked, whole)
