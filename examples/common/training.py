"""What a run is made of: the envs, the agent, the optimiser, and vecprep's objects around them."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.networks import Agent
from common.options import Augmentation, Options
from common.ranks import Ranks
from vecprep.augment import Crop, Cutout, Identity, OneOf
from vecprep.envs import make_procgen
from vecprep.nn import log_prob, sample_actions
from vecprep.replay import RolloutBuffer
from vecprep.schedules import AdaptiveDiscount, Linear
from vecprep.wrappers import NormalizeReward, RecordEpisodeStatistics, RecordTransitions

HORIZON_EPISODES = 100
HORIZON_QUANTILE = 0.8
HORIZON_MULTIPLIER = 3


def make_augmentation(name: Augmentation, seed: int) -> Any:
    if name == "crop":  # DrAC's
        return Crop(12, fill="edge", seed=seed)
    if name == "cutout":
        return Cutout(10, 29, seed=seed)
    if name == "crop-or-cutout":  # a third each, and a third unchanged
        crop, cutout = Crop(10, seed=seed + 1), Cutout(10, 29, seed=seed + 2)
        return OneOf(crop, cutout, Identity(), seed=seed)
    return None


class Training:
    """One process's share of a run."""

    def __init__(self, options: Options, ranks: Ranks) -> None:
        self.options, self.ranks, self.step = options, ranks, 0
        torch.manual_seed(options.seed)  # so that all ranks start from the same weights
        self.agent = Agent(options).to(ranks.device)
        self.optimizer = torch.optim.Adam(self.agent.parameters(), eps=1e-5, fused=True)
        self.learning_rate = Linear(
            options.learning_rate, options.final_learning_rate, options.total_steps
        )
        self.discount = None
        if options.adaptive_discount:
            self.discount = AdaptiveDiscount(options.gamma, horizon_multiplier=HORIZON_MULTIPLIER)
        self.episode_lengths: deque[int] = deque(maxlen=HORIZON_EPISODES)

        games = make_procgen(
            options.game,
            options.num_envs,
            difficulty=options.difficulty,
            num_levels=options.num_levels,
        )
        self.env = RecordEpisodeStatistics(games)
        if options.scale_rewards:
            self.env = NormalizeReward(self.env, options.gamma)

    def start(self) -> None:
        """Seed by rank and step, so that neither another rank nor a resume replays the games."""
        options, device = self.options, self.ranks.device
        sequence = np.random.SeedSequence([options.seed, self.ranks.rank, self.step])
        env_seed, torch_seed, augment_seed, order_seed = sequence.generate_state(4).tolist()
        torch.manual_seed(torch_seed)
        self.augment = make_augmentation(options.augmentation, augment_seed)
        self.rollout = RolloutBuffer(
            options.num_envs, options.rollout_steps, device=device, seed=order_seed
        )
        self.recorder = RecordTransitions(self.env, self.rollout)
        self.frames = torch.as_tensor(self.recorder.reset(seed=env_seed)[0], device=device)
        if self.step == 0:
            self.learn_frame_statistics(self.frames)

    @property
    def gamma(self) -> float:
        return self.options.gamma if self.discount is None else self.discount.gamma

    @torch.no_grad()
    def collect(self) -> Tensor:
        """Fill and finish `rollout`, set the learning rate, and give the actions' log-probs."""
        self.optimizer.param_groups[0]["lr"] = self.learning_rate(self.step)
        log_probs, values, self.episodes = [], [], []  # the raw return and length of each that ends
        self.rollout.clear()
        while not self.rollout.full:
            logits, value = self.agent(self.frames)
            values.append(value)
            actions = sample_actions(logits)
            log_probs.append(log_prob(logits, actions))
            frames, *_, info = self.recorder.step(actions.cpu().numpy())
            self.frames = torch.as_tensor(frames, device=self.ranks.device)
            for env in np.flatnonzero(info.get("_episode", ())):
                ended = info["episode"]
                self.episodes.append((ended["r"].item(env), ended["l"].item(env)))
        expected = self.agent.to_returns(torch.stack([*values, self.agent(self.frames)[1]]))
        estimator = {"gamma": self.gamma, "lambda_": self.options.gae_lambda}
        self.rollout.finish(values=expected[:-1], next_values=expected[-1], **estimator)
        self.step += self.rollout.mask.numel() * self.ranks.count
        if self.options.scale_rewards:
            self.ranks.merge_statistics({"env": self.env})
        return torch.stack(log_probs)

    def descend(self, loss: Tensor) -> None:
        """Take one optimiser step, on the mean of all ranks' losses."""
        self.optimizer.zero_grad()
        loss.backward()
        self.ranks.average_gradients(self.agent.parameters())
        torch.nn.utils.clip_grad_norm_(self.agent.parameters(), self.options.max_grad_norm)
        self.optimizer.step()

    def learn_value_statistics(self, returns: Tensor) -> None:
        scale = self.agent.value_scale
        if scale is not None:
            scale.update(returns)
            self.ranks.merge_statistics({"values": scale})
            # Each rank's PopArt took its own way to the merged scale, and rounded differently.
            self.ranks.copy_weights_of_first(self.agent.critic)

    def learn_frame_statistics(self, frames: Tensor) -> None:
        """Call this only after learning: PPO's ratio needs the inputs that the policy acted on."""
        if self.agent.frame_normalizer is not None:
            self.agent.frame_normalizer.update(frames)
            self.ranks.merge_statistics({"observations": self.agent.frame_normalizer})

    def adapt_discount(self, episode_lengths: list[int]) -> None:
        if self.discount is not None and episode_lengths:
            self.episode_lengths.extend(episode_lengths)
            self.discount.update(np.quantile(self.episode_lengths, HORIZON_QUANTILE))
            if self.options.scale_rewards:
                self.env.gamma = self.discount.gamma

    def statistics(self) -> dict[str, Any]:
        """Name the vecprep objects in use. A PopArt head is saved with the weights."""
        objects = {
            "env": self.env if self.options.scale_rewards else None,
            "observations": self.agent.frame_normalizer,
            "values": self.agent.value_normalizer,
            "discount": self.discount,
        }
        return {name: obj for name, obj in objects.items() if obj is not None}

    def state_dict(self) -> dict[str, Any]:
        return {
            "step": self.step,
            "agent": self.agent.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "episode_lengths": list(self.episode_lengths),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.step = state["step"]
        self.agent.load_state_dict(state["agent"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.episode_lengths.extend(state["episode_lengths"])
