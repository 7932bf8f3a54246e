"""Transforms of colours and brightness, for uint8 and float images."""

from collections.abc import Sequence
from typing import Any

from vecprep._arrays.checks import check_float, check_int
from vecprep._arrays.layout import ChannelAxis, Layout, Size
from vecprep._core.augment.plan import Param
from vecprep.augment._transform import Transform


class _Colors(Transform):
    _needs_rgb = True

    def output_size(self, image: Layout) -> Size:
        name = type(self).__name__
        if self._needs_rgb and not image.is_rgb:
            raise ValueError(
                f"{name} needs RGB images, 3 channels for each frame, but samples of shape "
                f"{image.shape} have {image.channels} with channel_axis={image.channel_axis}: "
                "pass colour images, or the channel_axis that holds their colours"
            )
        if not (image.is_float or image.dtype == "uint8"):
            raise TypeError(f"{name} needs uint8 or float images, got {image.dtype}")
        return image.size


class Grayscale(_Colors):
    """Set all three channels to `0.2125 R + 0.7154 G + 0.0721 B`; the parameter `gray` says where.

    Args:
        p: The probability that a sample turns grey.
        channel_axis: See `Transform`.
        seed: Repeats the draws.

    Examples:
        >>> import numpy as np
        >>> Grayscale(1.0, channel_axis=-1)(np.array([[[[255, 0, 0]]]], np.uint8))
        array([[[[54, 54, 54]]]], dtype=uint8)
    """

    _operation = ("grayscale",)

    def __init__(
        self, p: float = 0.5, *, channel_axis: ChannelAxis = "auto", seed: int | None = None
    ) -> None:
        super().__init__(channel_axis=channel_axis, seed=seed)
        self.p = check_float("p", p, 0, 1)

    def parameters(self, image: Layout) -> Sequence[Param]:
        return [Param("gray", 0, 1, "bool", weights=(1 - self.p, self.p))]

    def output_bounds(self, image: Layout, low: float, high: float) -> tuple[float, float]:
        return low, high


class Intensity(_Colors):
    """Multiply each sample, grey or not, by the parameter `factor`, as DrQ and SPR do on Atari.

    It is 1 + `scale` x a standard normal that is clipped to 2. uint8 is rounded and stays within
    0 to 255; floats are not clipped.

    Args:
        scale: The factor's standard deviation before the clipping.
        channel_axis: See `Transform`.
        seed: Repeats the draws.

    Examples:
        >>> import numpy as np
        >>> Intensity().apply(np.array([[[100, 250]]], np.uint8), {"factor": [1.1]})
        array([[[110, 255]]], dtype=uint8)
    """

    _operation = ("intensity",)
    _needs_rgb = False

    def __init__(
        self, scale: float = 0.05, *, channel_axis: ChannelAxis = "auto", seed: int | None = None
    ) -> None:
        super().__init__(channel_axis=channel_axis, seed=seed)
        self.scale = check_float("scale", scale, 0, 1e6)

    def parameters(self, image: Layout) -> Sequence[Param]:
        return [Param("factor", 1 - 2 * self.scale, 1 + 2 * self.scale, normal=True)]

    def output_bounds(self, image: Layout, low: float, high: float) -> tuple[float, float]:
        if not image.is_float:
            return 0, 255
        reach = 2 * self.scale + 1e-3 * (1 + 2 * self.scale)  # with room for float16's rounding
        scaled = [float(x) * factor for x in (low, high) for factor in (1 - reach, 1 + reach)]
        return min(scaled), max(scaled)


class ColorJitter(_Colors):
    """Change brightness, contrast, saturation and hue, in that order, clipping after each.

    With `grey` as `Grayscale` has it, and each frame's own mean:

        x = brightness x
        x = contrast x + (1 - contrast) mean(grey(x))
        x = saturation x + (1 - saturation) grey(x)
        x = x with `hue` turns added to its hue in HSV

    The four parameters have these names. Float images are taken as 0 to 1.

    Args:
        brightness: The factor is uniform from `max(0, 1 - brightness)` to `1 + brightness`.
        contrast: Likewise.
        saturation: Likewise.
        hue: The shift is uniform from `-hue` to `hue`. At 0.5, the most, any hue can result.
        channel_axis: See `Transform`.
        seed: Repeats the draws.

    Examples:
        >>> import numpy as np
        >>> red = np.array([[[[200, 0, 0]]]], np.uint8)
        >>> params = {"brightness": [0.5], "contrast": [1], "saturation": [1], "hue": [1 / 3]}
        >>> ColorJitter(channel_axis=-1).apply(red, params)
        array([[[[  0, 100,   0]]]], dtype=uint8)
    """

    _operation = ("jitter",)

    def __init__(
        self,
        brightness: float = 0.4,
        contrast: float = 0.4,
        saturation: float = 0.4,
        hue: float = 0.5,
        *,
        channel_axis: ChannelAxis = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__(channel_axis=channel_axis, seed=seed)
        self.brightness = check_float("brightness", brightness, 0)
        self.contrast = check_float("contrast", contrast, 0)
        self.saturation = check_float("saturation", saturation, 0)
        self.hue = check_float("hue", hue, 0, 0.5)
        self._core.assumes_pixel_range = True

    def parameters(self, image: Layout) -> Sequence[Param]:
        spreads = {name: getattr(self, name) for name in ("brightness", "contrast", "saturation")}
        factors = [Param(name, max(0, 1 - by), 1 + by) for name, by in spreads.items()]
        return [*factors, Param("hue", -self.hue, self.hue)]


class RandomConv(_Colors):
    """Pass each image through a random convolution, which changes colours and textures.

        result = clip(grey + weights * (image - grey)),  where grey is half of full intensity

    Working around mid-grey keeps the result in the images' range, where plain zero-mean weights
    would turn half of the channels black. Beyond the border the image is mid-grey. The parameter
    `weights` is `[sample, out, in, row, column]`, as `torch.nn.Conv2d` orders it, and uniform
    within `1 / kernel_size` of zero: Glorot's initialisation. Float images are taken as 0 to 1.

    Args:
        kernel_size: The side of the kernel, an odd number.
        channel_axis: See `Transform`.
        seed: Repeats the draws.

    Examples:
        >>> import numpy as np
        >>> invert = {"weights": -np.eye(3).reshape(1, 3, 3, 1, 1)}
        >>> RandomConv(1, channel_axis=-1).apply(np.array([[[[0, 55, 255]]]], np.uint8), invert)
        array([[[[255, 200,   0]]]], dtype=uint8)
    """

    def __init__(
        self, kernel_size: int = 3, *, channel_axis: ChannelAxis = "auto", seed: int | None = None
    ) -> None:
        super().__init__(channel_axis=channel_axis, seed=seed)
        self.kernel_size = check_int("kernel_size", kernel_size, 1)
        if self.kernel_size % 2 == 0:
            raise ValueError(f"kernel_size must be odd, got {kernel_size}")
        self._core.assumes_pixel_range = True

    @property
    def _operation(self) -> tuple[Any, ...]:
        return "convolve", self.kernel_size

    def parameters(self, image: Layout) -> Sequence[Param]:
        side = self.kernel_size
        return [Param("weights", -1 / side, 1 / side, shape=(3, 3, side, side))]
