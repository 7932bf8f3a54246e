"""The examples' runs whose folders are stored: how each starts, and how it goes on."""

import csv
import sys
from contextlib import nullcontext
from unittest import mock

import torch

import mujoco_ppo
import procgen_ppg
import vecprep
from tests.examples.procgen_runs import logged, train
from tests.released.pieces import moments, plain
from vecprep.wrappers import NormalizeObservation, NormalizeReward

PPG = {"example": procgen_ppg, "options": procgen_ppg.PPGOptions}
COLUMNS = ("gamma", "entropy", "value_loss", "consistency_loss", "auxiliary_value_loss")
PROCGEN = {
    "ppo_run": (
        {},
        "--normalize-observations --adaptive-discount --normalize-values popart"
        " --augmentation crop",
    ),
    "ppg_run": (
        PPG,
        "--normalize-observations --normalize-values running --rollouts-per-phase 1",
    ),
}


def start_procgen(name, folder):
    example, flags = PROCGEN[name]
    train(folder, 2, flags, **example)


def resume_procgen(name, folder):
    """Play one more rollout. The weights stay, since learning would magnify a CPU's rounding."""
    example, _ = PROCGEN[name]
    train(folder, 3, "--resume --learning-rate 1e-30 --final-learning-rate 0", **example)
    frames = vecprep.load_normalizer(folder / "statistics.safetensors", "observations")
    with (folder / "progress.csv").open() as file:
        *_, last = csv.DictReader(file)
    progress = {column: float(last[column]) for column in COLUMNS if column in last}
    return plain({"frames": moments(frames.stats), **progress})


def run_rllib(folder, flags):
    """Run the example in this process, on the Ray that it is already connected to."""
    import procgen_rllib

    with (
        mock.patch.object(sys, "argv", ["example", "--out", str(folder), *flags.split()]),
        mock.patch.object(procgen_rllib, "ray_session", return_value=nullcontext()),
    ):
        procgen_rllib.main()


def start_rllib(folder):
    flags = "--num-env-runners 0 --num-envs 2 --batch-size 32 --random-episodes 0"
    run_rllib(folder, f"{flags} --total-steps 64 --augment --normalize-observations")


def resume_rllib(folder):
    from vecprep.rllib import normalizer_from_checkpoint

    run_rllib(folder, "--resume --total-steps 96")
    (checkpoint,) = folder.glob("checkpoint-*")
    progress = {column: logged(folder, column) for column in ("step", "lr", "gamma")}
    return plain([moments(normalizer_from_checkpoint(checkpoint).stats), progress])


def start_mujoco(folder):
    mujoco_ppo.main(mujoco_ppo.Options(total_steps=1, out=folder))
    (folder / "policy.onnx").unlink()  # vecprep never reads it


def use_mujoco(folder):
    """Load the checkpoint, and give the agent's actions and the rewards' statistics."""
    checkpoint = torch.load(folder / "checkpoint.pt", weights_only=True)
    bare = mujoco_ppo.make_envs("Hopper-v4", mujoco_ppo.NUM_ENVS, 0)
    envs, agent = NormalizeReward(NormalizeObservation(bare)), mujoco_ppo.Agent(11, 3)
    agent.load_state_dict(checkpoint["agent"])
    vecprep.load_state_dict(envs, checkpoint["envs"])
    obs = envs.env.normalizer.normalize(torch.linspace(-1, 1, 22).view(2, 11))
    return plain(
        [agent.actor(obs), moments(envs.env.obs_rms), moments(envs.return_rms), envs.gamma]
    )
