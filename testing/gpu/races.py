"""What a training loop calls, beside the real rsl_rl where it is installed, and `torch.compile`."""

import importlib.util
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import vecprep
from testing.free_env import ACTIONS, FreeEnv, free_simulator
from testing.gae import advantages
from testing.gpu.case import Race
from testing.gpu.images import noise, to_floats
from testing.gpu.moments import RslFormula
from testing.gpu.returns import like_rsl_rl
from testing.gpu.speed import OURS, Filling
from testing.timing import Call, Contest
from vecprep.augment import Compose, Crop, ToFloat
from vecprep.nn import Normalize
from vecprep.replay import ReplayBuffer, RolloutBuffer
from vecprep.wrappers import NormalizeObservation, NormalizeReward, RecordTransitions

# At full size, and tiny.
ENVS, STEPS, CAPACITY = (4096, 4), (24, 2), (256, 3)
PLAIN, NESTED = {"policy": 235}, {"actor": 48, "critic": 235}


def _has_rsl_rl(module: str = "modules") -> bool:
    """Older releases lack some modules, such as the replay buffer."""
    return all(map(importlib.util.find_spec, ("rsl_rl", f"rsl_rl.{module}")))


def _compiled(call: Call, device: str) -> Call:
    """Without a GPU, the call is only traced."""
    return torch.compile(call, dynamic=False, backend="eager" if device == "cpu" else "inductor")


def _formula(make: Callable[[], Call], device: str) -> dict[str, Call]:
    return {"the formula": make(), "the formula, compiled": _compiled(make(), device)}


def _random(device: str, *shape: int) -> Tensor:
    return (3 + torch.randn(shape, generator=torch.Generator().manual_seed(0))).to(device)


def _rsl_normalizer(x: Tensor, learns: bool = True) -> Call:
    from rsl_rl.modules import EmpiricalNormalization

    module = EmpiricalNormalization(x.shape[1]).to(x.device)
    return (lambda: (module.update(x), module(x))) if learns else partial(module, x)


def _normalizers(x: Tensor, learns: bool, device: str) -> dict[str, Call]:
    def make() -> Call:
        formula = RslFormula(x)
        return lambda: formula(x, learns)

    real = {"rsl_rl": _rsl_normalizer(x, learns)} if _has_rsl_rl() else {}
    return real | _formula(make, device)


def _module(rows: int, width: int, learns: bool, device: str, tiny: bool) -> Contest:
    x = _random(device, 4 if tiny else rows, width)
    (module := Normalize(width).to(device))(x)
    return Contest(partial(module.train(learns), x), _normalizers(x, learns, device), x.clone)


def _values(device: str, tiny: bool) -> Contest:
    x, scale = _random(device, STEPS[tiny] * ENVS[tiny]), vecprep.ValueNormalizer()
    peers = _normalizers(x[:, None], True, device)
    return Contest(lambda: (scale.update(x), scale.normalize(x)), peers, x.clone)


def _simulator(
    widths: dict[str, int], device: str, tiny: bool, finals: bool = False
) -> tuple[FreeEnv, dict[str, Tensor], Tensor]:
    """Return an env, its observations as a dict, and actions."""
    entries = {key: _random(device, ENVS[tiny], width) for key, width in widths.items()}
    env = free_simulator(entries.get("policy", entries), finals=finals)
    return env, entries, _random(device, ENVS[tiny], ACTIONS)


def _stepping(envs: Any, actions: Tensor) -> Call:
    envs.reset()
    return partial(envs.step, actions)


def _wrappers(widths: dict[str, int], finals: bool, device: str, tiny: bool) -> Contest:
    env, entries, actions = _simulator(widths, device, tiny, finals)
    rewards = env.result[1]

    def make() -> Call:
        formulas, scale = [(RslFormula(x), x) for x in entries.values()], like_rsl_rl(rewards)
        return lambda: ([formula(x, True) for formula, x in formulas], scale())

    peers = _formula(make, device)
    if _has_rsl_rl():
        from rsl_rl.modules import EmpiricalDiscountedVariationNormalization as RewardScaler

        calls = [*map(_rsl_normalizer, entries.values())]
        calls.append(partial(RewardScaler(()).to(device), rewards))
        peers["rsl_rl"] = lambda: [call() for call in calls]
    ours = _stepping(NormalizeReward(NormalizeObservation(env)), actions)
    return Contest(ours, peers, lambda: [x.clone() for x in entries.values()])


def _gae(device: str, tiny: bool) -> Contest:
    contest = advantages(STEPS[tiny], ENVS[tiny], device)
    return Contest(contest.ours, _formula(lambda: contest.peers["a torch loop"], device))


def _transition(kind: Any, env: FreeEnv, entries: dict[str, Tensor], actions: Tensor) -> Any:
    """Return a step as one of rsl_rl's two storages takes it."""
    from tensordict import TensorDict

    step, (_, rewards, ended, *_) = kind.Transition(), env.result
    step.observations = step.next_observations = TensorDict(entries, [len(actions)])
    step.actions, step.rewards, step.dones, step.terminated = actions, rewards, ended, ended
    step.values, step.actions_log_prob, step.distribution_params = rewards[:, None], rewards, ()
    return step


def _rollouts(device: str, tiny: bool) -> tuple[Filling, RolloutBuffer, Any]:
    """Return the contest of recording a rollout, and both storages, full."""
    (env, entries, actions), steps = _simulator(PLAIN, device, tiny), STEPS[tiny]
    buffer, storage = RolloutBuffer(len(actions), steps, device=device, seed=0), None
    step = _stepping(RecordTransitions(env, buffer), actions)
    floor = entries["policy"].repeat(steps, 1).clone
    contest = Filling(lambda: [step() for _ in range(steps)], {}, floor, {OURS: buffer.clear})
    contest.ours()
    if _has_rsl_rl():
        from rsl_rl.storage import RolloutStorage

        theirs = _transition(RolloutStorage, env, entries, actions)
        storage = RolloutStorage("rl", len(actions), steps, theirs.observations, [ACTIONS], device)
        contest.peers = {"rsl_rl": lambda: [storage.add_transition(theirs) for _ in range(steps)]}
        contest.clears = {OURS: buffer.clear, "rsl_rl": storage.clear}
        contest.peers["rsl_rl"]()
    return contest, buffer, storage


def _recording_rollout(device: str, tiny: bool) -> Contest:
    return _rollouts(device, tiny)[0]


def _finishing(device: str, tiny: bool) -> Contest:
    buffer, layers = _rollouts(device, tiny)[1], []
    for width in (PLAIN["policy"], 512), (512, 256), (256, 128):
        layers += torch.nn.Linear(*width), torch.nn.ELU()
    critic = torch.nn.Sequential(*layers, torch.nn.Linear(128, 1), torch.nn.Flatten(0)).to(device)
    alone = partial(critic.requires_grad_(False), buffer.obs.flatten(0, 1))
    return Contest(partial(buffer.finish, critic), {"the critic alone": alone})


def _minibatches(device: str, tiny: bool) -> Contest:
    _, buffer, storage = _rollouts(device, tiny)
    buffer.finish(lambda obs: obs[:, 0])
    extras, epochs = {"log_prob": _random(device, STEPS[tiny], ENVS[tiny])}, 1 if tiny else 5

    def ours() -> int:
        return sum(1 for _ in range(epochs) for _ in buffer.minibatches(4, extras=extras))

    def theirs() -> int:
        return sum(1 for _ in storage.mini_batch_generator(4, epochs))

    return Contest(ours, {"rsl_rl": theirs} if storage else {})


def _replay(use: str | int, widths: dict[str, int], device: str, tiny: bool) -> Contest:
    """`use` is "add", "record", or the size of a sample."""
    (env, entries, actions), capacity = _simulator(widths, device, tiny), CAPACITY[tiny]
    buffer = ReplayBuffer(len(actions), capacity, n_step=3, device=device, seed=0)
    obs, rewards, terminated, truncated, _ = env.result
    add = partial(buffer.add, obs, actions, rewards, obs, terminated, truncated)
    add = _stepping(RecordTransitions(env, buffer), actions) if use == "record" else add
    adds, samples = {OURS: add}, {OURS: buffer.sample}
    if _has_rsl_rl("storage.replay_buffer"):
        from rsl_rl.storage.replay_buffer import ReplayBuffer as Theirs

        theirs = Theirs(len(actions), capacity * len(actions), device=device)
        adds["rsl_rl"] = partial(theirs.add_transition, _transition(Theirs, env, entries, actions))
        samples["rsl_rl"] = partial(theirs.sample, length=3)
    for call in [*adds.values()] * capacity:
        call()
    if isinstance(use, str):
        return Contest(adds.pop(OURS), adds, lambda: [x.clone() for x in entries.values()])
    count = 4 if tiny else use
    calls = {name: partial(sample, count) for name, sample in samples.items()}
    return Contest(calls.pop(OURS), calls, _random(device, 2 * count, sum(widths.values())).clone)


def _shifting(shape: tuple[int, ...], device: str, tiny: bool) -> Contest:
    contest = to_floats(shape, torch.float32, device, tiny)
    compiled = {"indexing, compiled": _compiled(contest.peers["indexing"], device)}
    return Contest(contest.ours, {**contest.peers, **compiled}, contest.floor)


def _drq_batch(device: str, tiny: bool) -> Contest:
    envs, capacity, count, side = (2, 3, 2, 10) if tiny else (16, 1000, 256, 84)
    buffer = ReplayBuffer(envs, capacity, n_step=3, frame_stack=3, device=device, seed=0)
    obs = noise(device, envs, 3, side, side).repeat(1, 3, 1, 1)  # so a stack follows itself
    actions, never = _random(device, envs, 6), torch.zeros(envs, dtype=torch.bool, device=device)
    for _ in range(capacity):
        buffer.add(obs, actions, actions[:, 0], obs, never, never)
    prepare = Compose(Crop(4, fill="edge"), ToFloat(shift=-0.5), seed=0)

    def ours() -> list[Tensor]:
        batch = buffer.sample(count)
        return [prepare(batch["obs"]), prepare(batch["next_obs"])]

    return Contest(ours, floor=noise(device, 2 * count, 9, side, side).float)


def _host_frames(device: str, tiny: bool) -> Contest:
    """The policy needs each observation on the device too."""
    frames, steps = noise("cpu", *((2, 8, 8, 3) if tiny else (64, 64, 64, 3))).numpy(), STEPS[tiny]
    env, buffer = free_simulator(frames), RolloutBuffer(len(frames), steps, device=device)
    actions, upload = env.action_space.sample(), partial(torch.as_tensor, device=device)
    step = _stepping(RecordTransitions(env, buffer), actions)
    parts = (*env.result[:3], actions)
    stores = [torch.stack([upload(x)] * steps) for x in parts]

    def plain() -> None:
        for time in range(steps):
            for store, part in zip(stores, parts, strict=True):
                store[time] = upload(part)

    def ours() -> list[Tensor]:
        return [upload(step()[0]) for _ in range(steps)]

    return Filling(ours, {"plain torch": plain}, clears={OURS: buffer.clear})


_fast = partial(Race, at_least=3)
_large = partial(_fast, within=1.5)
_eager = partial(Race, eager_only=(OURS,))
_wrapped = partial(_fast, eager_only=("rsl_rl",))  # its reward scaler waits for the device
RACES = [
    _fast("nn.Normalize learns, 4096 x 235", partial(_module, 4096, 235, True)),
    _fast("nn.Normalize learns, 4096 x 48", partial(_module, 4096, 48, True)),
    _fast("nn.Normalize frozen, 4096 x 235", partial(_module, 4096, 235, False)),
    _large("nn.Normalize frozen, 98304 x 235", partial(_module, 98304, 235, False)),
    _wrapped("both normalising wrappers, 4096 x 235", partial(_wrappers, PLAIN, False)),
    _wrapped("both normalising wrappers, final observations", partial(_wrappers, PLAIN, True)),
    _wrapped("both normalising wrappers, two entries", partial(_wrappers, NESTED, False)),
    _fast("ValueNormalizer, update and use 98304", _values),
    _fast("RecordTransitions, a rollout of 24 x 4096 x 235", _recording_rollout),
    _eager("RecordTransitions, a rollout of 24 x 64 frames from the host", _host_frames),
    _eager("RolloutBuffer.finish, with a 512-256-128 critic", _finishing),
    _eager("RolloutBuffer.minibatches, 5 epochs of 4", _minibatches),
    _fast("advantages, 24 x 4096", _gae),
    _fast("RecordTransitions, replay of 4096 x 235", partial(_replay, "record", PLAIN)),
    _fast("ReplayBuffer.add, 4096 x 235", partial(_replay, "add", PLAIN)),
    _fast("ReplayBuffer.add, two entries", partial(_replay, "add", NESTED)),
    _fast("ReplayBuffer.sample, 256 x 235, 3-step", partial(_replay, 256, PLAIN)),
    _large("ReplayBuffer.sample, 32768 x 235, 3-step", partial(_replay, 32768, PLAIN)),
    _large("ReplayBuffer.sample, 32768, two entries", partial(_replay, 32768, NESTED)),
    _large("DrQ: shift 256 x 9 x 84 x 84 to floats", partial(_shifting, (256, 9, 84, 84))),
    _large("DrQ: shift 2048 frames to floats", partial(_shifting, (2048, 64, 64, 3))),
    Race("DrQ: sample 256 stacks, and shift both to floats", _drq_batch),
]
