"""Statistics and normalisation, beside the formula of rsl_rl's `EmpiricalNormalization`."""

from functools import partial

import torch

from testing.gpu.case import Case
from testing.timing import Contest
from vecprep import Normalizer, RunningMeanStd
from vecprep._core import core_of


class RslFormula:
    """The operations that rsl_rl runs, in its order, so that it need not be installed."""

    def __init__(self, x: torch.Tensor) -> None:
        self.mean, self.var, self.std = (x.new_full(x[:1].shape, value) for value in (0, 1, 1))
        self.count = x.new_zeros((), dtype=torch.long)

    def __call__(self, x: torch.Tensor, learn: bool) -> torch.Tensor:
        if learn:
            self.count += len(x)
            rate = len(x) / self.count
            var, mean = x.var(0, correction=0, keepdim=True), x.mean(0, keepdim=True)
            gap = mean - self.mean
            self.mean += rate * gap
            self.var += rate * (var - self.var + gap * (mean - self.mean))
            self.std = self.var.sqrt()
        return (x - self.mean) / (self.std + 1e-2)


def _data(device: str, shape: tuple[int, ...], seed: int = 0) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    if len(shape) == 4:
        return torch.randint(256, shape, generator=generator, dtype=torch.uint8).to(device)
    return (3 + 2 * torch.randn(shape, generator=generator)).to(device)


def _vectors(device: str, tiny: bool, seed: int = 0) -> torch.Tensor:
    return _data(device, (150, 19) if tiny else (4096, 235), seed)


def _flags(x: torch.Tensor, axes: int) -> torch.Tensor:
    return _data(x.device, x.shape[:axes], seed=2) > 4


def step(device: str, tiny: bool, learn: bool) -> Contest:
    x = _vectors(device, tiny)
    normalizer = Normalizer(x.shape[1])
    normalizer.update(_vectors("cpu", tiny, seed=1).numpy())
    ours = partial(normalizer if learn else normalizer.normalize, x)
    return Contest(ours, {"rsl_rl": partial(RslFormula(x), x, learn)}, x.clone)


def with_finals(device: str, tiny: bool) -> Contest:
    x, finals = _vectors(device, tiny), _vectors(device, tiny, seed=1)
    normalizer = Normalizer(x.shape[1], decay=0.9)
    normalizer(x)  # as a reset does
    return Contest(
        partial(core_of(normalizer).run_with_finals, x, True, finals, _flags(x, 1)), {}, x.clone
    )


def nested(device: str, tiny: bool) -> Contest:
    x = _vectors(device, tiny)
    pixels = _data(device, (len(x), 3, 2, 2) if tiny else (len(x), 3, 16, 16))
    batch = {"actor": x[:, :5].contiguous(), "critic": x, "camera": pixels}
    normalizer = Normalizer(channel_axis=1)
    normalizer(batch)
    return Contest(partial(core_of(normalizer).run_with_finals, batch, True, batch, _flags(x, 1)))


def awkward(device: str, tiny: bool) -> Contest:
    x = _vectors(device, tiny)
    x[::7, 1], x[:, 2] = torch.nan, torch.inf
    normalizer = Normalizer(x.shape[1], decay=0.9999, decay_per="sample", on_nonfinite="ignore")
    normalizer.freeze(0)
    return Contest(partial(normalizer, x, _flags(x, 1)), {}, x.clone)


def frames(device: str, tiny: bool, channel_axis: int | None) -> Contest:
    shape = (5, 6, 7, 3) if tiny else (1024, 64, 64, 3)
    x = _data(device, shape).movedim(-1, channel_axis or -1).contiguous()
    return Contest(partial(Normalizer(x.shape[1:], channel_axis=channel_axis), x), {}, x.float)


def inverse(device: str, tiny: bool) -> Contest:
    x = _vectors(device, tiny)
    normalizer = Normalizer(x.shape[1], dtype="float64")
    normalizer.update(x)
    return Contest(partial(normalizer.denormalize, x), {}, x.double)


def by_agent(device: str, tiny: bool) -> Contest:
    x = _data(device, (150, 4) if tiny else (98304, 4))
    return Contest(partial(RunningMeanStd(4, decay=0.9).update, x, _flags(x, 2)), {}, x.clone)


def _learned(contest: Contest) -> list[torch.Tensor]:
    stats = contest.ours.func.__self__
    return [torch.tensor(values) for values in (stats.mean, stats.var, stats.count)]


CASES = [
    Case("learn and normalise 4096 x 235", partial(step, learn=True), 2, lean=True, at_least=3),
    Case("normalise 4096 x 235, frozen", partial(step, learn=False), 1, lean=True, at_least=3),
    Case("normalise 4096 x 235 with final observations", with_finals, 2, lean=True),
    Case("normalise three entries with final observations", nested, 2, lean=True),
    Case("normalise 4096 x 235 with a mask, NaN and decay", awkward, 2, lean=True),
    Case("normalise 1024 frames by pixel", partial(frames, channel_axis=None), 2, lean=True),
    Case("normalise 1024 frames by channel, first", partial(frames, channel_axis=1), 2, lean=True),
    Case("normalise 1024 frames by channel, last", partial(frames, channel_axis=-1), 2, lean=True),
    Case("denormalise 4096 x 235", inverse, 1, lean=True),
    Case("statistics to normalise 4 agents, each with a mask", by_agent, 4, shows=_learned),
]
