"""The agent: uint8 frames in, action logits and values out."""

import torch
from torch import Tensor, nn

import vecprep
from common.options import Options
from vecprep.augment import ToFloat
from vecprep.nn import PopArt

FRAME_SHAPE = (64, 64, 3)
NUM_ACTIONS = 15
FEATURES = 256
TO_FLOAT = ToFloat()  # from 0 to 1


class ContrastConv(nn.Conv2d):
    """Filters that sum to 0, so they see sprites and not the colour of each level's background."""

    GAIN = 8  # the contrast within a patch is small beside its brightness

    def forward(self, x: Tensor) -> Tensor:
        filters = self.GAIN * (self.weight - self.weight.mean((2, 3), keepdim=True))
        return nn.functional.conv2d(x, filters, self.bias, self.stride, self.padding)


def small_cnn() -> nn.Sequential:
    """Three strided layers: half a million multiplications a frame, against IMPALA's 31 million."""
    return nn.Sequential(
        *(_initialised(ContrastConv(3, 16, 4, stride=4)), nn.ReLU(inplace=True)),
        *(_initialised(nn.Conv2d(16, 32, 2, stride=2)), nn.ReLU(inplace=True)),
        *(_initialised(nn.Conv2d(32, 32, 3, stride=2, padding=1)), nn.ReLU(inplace=True)),
        nn.Flatten(),
        *(_initialised(nn.Linear(32 * 4 * 4, FEATURES)), nn.ReLU(inplace=True)),
    )


def impala_cnn() -> nn.Sequential:
    """The residual network of the Procgen papers, with 16, 32 and 32 channels."""
    layers: list[nn.Module] = []
    for before, channels in ((3, 16), (16, 32), (32, 32)):
        layers += nn.Conv2d(before, channels, 3, padding=1), nn.MaxPool2d(3, stride=2, padding=1)
        layers += Residual(channels), Residual(channels)
    return nn.Sequential(
        *layers, nn.ReLU(), nn.Flatten(), nn.Linear(32 * 8 * 8, FEATURES), nn.ReLU()
    )


class Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        first, second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.branch = nn.Sequential(nn.ReLU(), first, nn.ReLU(), second)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)


class Agent(nn.Module):
    """A policy and a critic on one encoder. A forward pass never changes any statistics."""

    def __init__(self, options: Options) -> None:
        super().__init__()
        self.encoder = small_cnn() if options.network == "small" else impala_cnn()
        self.policy = _initialised(nn.Linear(FEATURES, NUM_ACTIONS), gain=0.01)
        head = PopArt if options.normalize_values == "popart" else nn.Linear
        self.critic = _initialised(head(FEATURES, 1), gain=0.1)
        self.value_normalizer = self.frame_normalizer = None
        if options.normalize_values == "running":
            self.value_normalizer = vecprep.ValueNormalizer()
        if options.normalize_observations:
            self.frame_normalizer = vecprep.Normalizer(FRAME_SHAPE, channel_axis=-1)
        self.to(memory_format=torch.channels_last)  # the order that frames already have in memory

    def features(self, frames: Tensor) -> Tensor:
        if self.frame_normalizer is None:
            inputs = TO_FLOAT(frames)
        else:
            inputs = self.frame_normalizer.normalize(frames)
        return self.encoder(inputs.permute(0, 3, 1, 2))

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """Return logits, and values in the critic's own units."""
        features = self.features(frames)
        return self.policy(features), self.critic(features).squeeze(-1)

    @property
    def value_scale(self) -> vecprep.ValueNormalizer | PopArt | None:
        """What relates the critic's units to returns, or None if they are the same."""
        return self.critic if isinstance(self.critic, PopArt) else self.value_normalizer

    def to_returns(self, values: Tensor) -> Tensor:
        scale = self.value_scale
        return values if scale is None else scale.denormalize(values)

    def to_values(self, returns: Tensor) -> Tensor:
        scale = self.value_scale
        return returns if scale is None else scale.normalize(returns)


def _initialised(layer: nn.Module, gain: float = 2**0.5) -> nn.Module:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
