"""What each of three real gloo processes does; a failed check fails the process."""

import os
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from numpy.testing import assert_allclose
from rl_games.algos_torch.running_mean_std import RunningMeanStd as RlGamesMeanStd
from rsl_rl.modules import EmpiricalNormalization

import vecprep
from testing.scripted_env import run, scripted
from tests.stats.test_running import weighted_moments
from vecprep import Normalizer, RunningMeanStd, sync
from vecprep.nn import Normalize, PopArt, SkrlScaler, replace_normalizers
from vecprep.wrappers import NormalizeObservation, NormalizeReward

RANKS = 3


def data(rank, turn):
    """Unequal, drifting batches, far from zero; rank 2 is idle on even turns."""
    length = 0 if rank == 2 and turn % 2 == 0 else 3 + 40 * rank + turn
    values = np.random.default_rng([rank, turn]).normal(
        1e4 + 5 * turn + rank, 1 + rank, (length, 3)
    )
    return values.astype(np.float32)


def pooled(turns):
    return np.concatenate([data(rank, turn) for turn in turns for rank in range(RANKS)])


def assert_holds(stats, values, weights=None):
    weights = np.ones(len(values)) if weights is None else weights
    _, mean, var = weighted_moments(values, weights)
    assert_allclose([stats.mean, stats.var], [mean, var], rtol=1e-9)
    assert stats.count == pytest.approx(weights.sum(), rel=1e-12)
    everyone = [None] * RANKS
    dist.all_gather_object(everyone, stats.state_dict())
    assert everyone == [everyone[0]] * RANKS


def zeros_and_tens(rank):
    stats = RunningMeanStd()
    stats.update([[0, 0], [10, 10], []][rank])
    sync(stats)
    assert (stats.mean, stats.var, stats.count) == (5, 25, 4)
    before = stats.state_dict()
    sync(stats)
    assert stats.state_dict() == before


def drifting_with_an_idle_rank_that_has_no_shape(rank):
    normalizer = Normalizer(keys="x")
    for turn in range(8):
        with vecprep.use_device_path():
            batch = data(rank, turn)
            normalizer({"x": torch.from_numpy(batch) if rank else batch, "y": batch})
        if turn != 3:
            sync(normalizer)
            assert_holds(normalizer.stats["x"], pooled(range(turn + 1)))


def one_collective(rank):
    objects = {"a": Normalizer({"x": 3, "y": 2}), "b": RunningMeanStd(), "c": PopArt(2)}
    before = dist.group.WORLD._get_sequence_number_for_group()
    sync(objects)
    assert dist.group.WORLD._get_sequence_number_for_group() == before + 1


def decay_is_that_of_one_process(rank):
    for per, decay in (("update", 0.8), ("sample", 0.99)):
        stats, weights = RunningMeanStd(3, decay=decay, decay_per=per), np.zeros(0)
        for turn in range(4):
            stats.update(data(rank, turn))
            sync(stats)
            offered = len(pooled([turn]))
            weights = weights * decay ** (offered if per == "sample" else 1)
            weights = np.append(weights, np.ones(offered))
        assert_holds(stats, pooled(range(4)), weights)


def resumes(rank):
    def trained():
        stats = RunningMeanStd(3)
        stats.update(data(rank, 0))
        sync(stats)
        stats.update(data(rank, 1))
        return stats

    states = [None] * RANKS
    dist.all_gather_object(states, trained().state_dict())
    rank_zeros = np.concatenate([pooled([0]), data(0, 1), pooled([2])])
    for state, expected in [
        (states[rank], pooled(range(3))),  # each rank its own file
        (states[0], rank_zeros),  # all the same file
        (None if rank else states[0], rank_zeros),  # only rank 0
    ]:
        stats = RunningMeanStd(3)
        if state:
            stats.load_state_dict(state)
        stats.update(data(rank, 2))
        sync(stats)
        assert_holds(stats, expected)


def wrapper_stacks_with_shared_statistics(rank):
    envs = NormalizeObservation(NormalizeReward(scripted([rank + 2] * (rank + 1)), gamma=0))
    evaluation = NormalizeObservation(scripted([2]), normalizer=envs.normalizer)
    run(envs, 7)
    returns = envs.env.normalizer.returns
    sync({"training": envs, "evaluation": evaluation})
    everyone = [None] * RANKS
    dist.all_gather_object(everyone, [(e.observations, e.rewards) for e in envs.unwrapped.envs])
    logs = [log for ranks_logs in everyone for log in ranks_logs]
    assert_holds(envs.obs_rms, np.concatenate([observations for observations, _ in logs]))
    assert_holds(envs.env.return_rms, np.concatenate([r for _, rewards in logs for r in rewards]))
    assert_allclose(envs.env.normalizer.returns, returns)


def distributed_data_parallel(rank):
    torch.manual_seed(0)
    model = torch.nn.Sequential(Normalize(3), PopArt(3, decay=None))
    parallel, probe = torch.nn.parallel.DistributedDataParallel(model), torch.ones(1, 3)
    for turn in (1, 3):
        parallel(torch.from_numpy(data(rank, turn))).sum().backward()
    own = np.concatenate([data(rank, 1), data(rank, 3)])
    assert_allclose(model[0].normalizer.stats.mean, own.mean(0, np.float64), rtol=1e-12)
    head = model[1]
    before = head.denormalize(head(probe))
    head.update(own[:, 0] - 1e4)
    sync(parallel)
    assert_holds(model[0].normalizer.stats, pooled([1, 3]))
    assert_holds(head.stats, pooled([1, 3])[:, :1] - 1e4)
    torch.testing.assert_close(head.denormalize(head(probe)), before, atol=1e-5, rtol=0)


def mismatches_are_errors_on_every_rank(rank):
    trained, head = PopArt(2), PopArt(2)
    trained.update([900.0, 1100.0])
    if rank == 0:
        head.load_state_dict(trained.state_dict())
    for obj, message in [
        (RunningMeanStd(3 if rank else 4), r"shape \(4,\).*shape \(3,\)"),
        (RunningMeanStd((2, 3) if rank else (3, 2)), r"shape \(3, 2\)"),
        (RunningMeanStd(decay=0.5 if rank == 2 else None), "rank 2 has.*decay 0.5"),
        ({"a" if rank else "b": RunningMeanStd()}, "what they hold"),
        (head, "loaded on every rank"),
    ]:
        with pytest.raises(ValueError, match=message):
            sync(obj)


def subgroups(rank):
    group, stats = dist.new_group([0, 1]), RunningMeanStd(3)
    stats.update(data(rank, 1))
    if rank < 2:
        sync(stats, group)
        assert stats.count == len(data(0, 1)) + len(data(1, 1))
    else:
        with pytest.raises(ValueError, match="not in the group"):
            sync(stats, group)
    sync(stats)
    assert_holds(stats, pooled([1]))


def accelerate(rank):
    from accelerate import Accelerator

    with mock.patch.dict(os.environ, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS)):
        accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Sequential(Normalize(3), torch.nn.Linear(3, 1)))
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel)
    for turn in (1, 3):
        accelerator.backward(model(torch.from_numpy(data(rank, turn))).sum())
        sync(model)
    assert_holds(accelerator.unwrap_model(model)[0].normalizer.stats, pooled([1, 3]))


def inside_trainers(rank):
    """rsl_rl's merge in each update, after its broadcast of rank 0's state; the others in sync."""
    model = torch.nn.Sequential(
        EmpiricalNormalization(3), RlGamesMeanStd((3,)), SkrlScaler(3, "cpu")
    )
    replace_normalizers(model)
    rsl_rl, rl_games, skrl = model
    if rank == 0:
        rsl_rl.load_state_dict(rsl_rl.state_dict() | {"count": torch.tensor(1)})
    for tensor in rsl_rl.state_dict().values():
        dist.broadcast(tensor, src=0)
    parallel = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Sequential(rl_games, torch.nn.Linear(3, 1))
    )
    for turn in range(3):
        batch = torch.from_numpy(data(rank, turn))
        rsl_rl.update(batch), skrl(batch, train=True)
        for part in batch.tensor_split(2):
            parallel(part).sum().backward()
        values = np.concatenate([pooled(range(turn + 1)), [[-1] * 3, [1] * 3]])
        weights = np.append(np.ones(len(values) - 2), [0.5, 0.5])  # the sample that they start with
        _, mean, var = weighted_moments(values, weights)
        assert_allclose([rsl_rl.mean, rsl_rl.std**2], [mean, var], rtol=1e-6)
        sync(model)
        assert_allclose([rl_games.running_mean, rl_games.running_var], [mean, var], rtol=1e-9)
        assert_allclose([skrl.running_mean, skrl.running_variance], [mean, var], rtol=1e-9)
        assert rsl_rl.count == rl_games.count == skrl.current_count == weights.sum()


def replaced_inside_distributed_data_parallel(rank):
    model = torch.nn.Sequential(RlGamesMeanStd((3,)), torch.nn.Linear(3, 1))
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    assert replace_normalizers(parallel) == 1
    for _ in range(2):
        parallel(torch.full((2, 3), 13.0 * rank)).sum().backward()
    sync(parallel)
    assert model[0].count == 13  # with the sample at 0 that it starts with
    assert_allclose(model[0].running_mean, 12)


SCENARIOS = [
    zeros_and_tens,
    drifting_with_an_idle_rank_that_has_no_shape,
    one_collective,
    decay_is_that_of_one_process,
    resumes,
    wrapper_stacks_with_shared_statistics,
    distributed_data_parallel,
    mismatches_are_errors_on_every_rank,
    inside_trainers,
    replaced_inside_distributed_data_parallel,
    subgroups,
    accelerate,
]

if __name__ == "__main__":
    own_rank, meeting_file = int(sys.argv[1]), sys.argv[2]
    dist.init_process_group("gloo", f"file://{meeting_file}", rank=own_rank, world_size=RANKS)
    for scenario in SCENARIOS:
        scenario(own_rank)
        print(f"passed {scenario.__name__}", flush=True)
    dist.barrier()
    dist.destroy_process_group()
