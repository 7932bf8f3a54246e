"""ToFloat, the one transform that changes the dtype and the order of axes."""

import numpy as np

from vecprep._arrays.checks import FLOAT_SIZES, check_bool, check_float, check_float_dtype
from vecprep._arrays.layout import ChannelAxis, Layout
from vecprep._arrays.types import DType
from vecprep._core.augment.plan import Plan, make_plan
from vecprep.augment._transform import Transform

_LARGEST = float(np.finfo(np.float32).max)


class ToFloat(Transform):
    """Convert images to `x * scale + shift`, in the same pass as the transforms before it.

    The result is torch's `(x.float() * scale + shift).to(dtype)`, bit for bit. If the images or
    `dtype` are float64, so is the arithmetic. `center` converts too.

    Args:
        scale: The factor. The default turns uint8 into 0 to 1.
        shift: Added to the product.
        dtype: float16, float32, float64 or, for tensors, bfloat16. None is float32.
        channels_first: Move a last channel axis to before height and width, in memory too.
        channel_axis: That of the input; see `Transform`.
        seed: For a `Compose`, since this draws nothing.

    Examples:
        >>> from vecprep.augment import Compose, Crop
        >>> prepare = Compose(Crop(4, fill="edge"), ToFloat(shift=-0.5, channels_first=True))
        >>> inputs = prepare(np.full((8, 64, 64, 3), 255, np.uint8))
        >>> inputs.shape, inputs.max()
        ((8, 3, 64, 64), np.float32(0.5))
    """

    _operation = ("convert",)

    def __init__(
        self,
        scale: float = 1 / 255,
        shift: float = 0.0,
        *,
        dtype: DType | None = None,
        channels_first: bool = False,
        channel_axis: ChannelAxis = "auto",
        seed: int | None = None,
    ) -> None:
        super().__init__(channel_axis=channel_axis, seed=seed)
        self.scale = check_float("scale", scale, -_LARGEST, _LARGEST)
        self.shift = check_float("shift", shift, -_LARGEST, _LARGEST)
        self.dtype = check_float_dtype(dtype)
        self.channels_first = check_bool("channels_first", channels_first)
        self._core.converts = True

    def output_bounds(self, image: Layout, low: float, high: float) -> tuple[float, float]:
        ends = np.array([low, high] if self.scale else [0, 0], self._precision(image))
        with np.errstate(over="ignore"):  # rounded as pixels are, so that none lies outside
            ends = ends * ends.dtype.type(self.scale) + ends.dtype.type(self.shift)
            ends = ends if self.dtype == "bfloat16" else ends.astype(self.dtype)
        return ends.min(), ends.max()

    def _precision(self, image: Layout) -> str:
        return "float64" if "float64" in (image.dtype, self.dtype) else "float32"

    def _built_in_plan(self, image: Layout) -> Plan:
        axis = -3 if self.channels_first and image.channel_axis else image.channel_axis
        size = (image.stack, image.channels, *image.size)
        result = Layout(*size, axis, self.dtype, FLOAT_SIZES[self.dtype])
        settings = (self.scale, self.shift, self._precision(image))
        return make_plan("convert", image, result, [], *settings)

    def _center_plan(self, image: Layout) -> Plan:
        return self._plan(image)
