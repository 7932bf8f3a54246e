"""Each transform worked out apart from vecprep, one frame at a time and in float64.

A sample here is `[stack, height, width, channel]`.
"""

import numpy as np
from scipy import ndimage
from skimage import color, util

from vecprep import augment


def crop(transform, sample, params, white):
    pad, mode = transform.pad, {"zero": "constant", "edge": "edge"}[transform.fill]
    padded = np.pad(sample, ((0, 0), (pad, pad), (pad, pad), (0, 0)), mode)
    window = (len(sample), *(transform.size or sample.shape[1:3]), sample.shape[3])
    return util.view_as_windows(padded, window)[0, params["top"], params["left"], 0]


def translate(transform, sample, params, white):
    before = (params["top"], params["left"])
    sides = zip(before, transform.size, sample.shape[1:3], strict=True)
    return np.pad(sample, ((0, 0), *((at, canvas - own - at) for at, canvas, own in sides), (0, 0)))


def cutout(transform, sample, params, white):
    levels = params["color"] / 255 * white if "color" in params else np.resize(transform.color, 3)
    channels = sample.shape[3]
    result = sample.copy()
    rows = slice(params["top"], params["top"] + params["height"])
    columns = slice(params["left"], params["left"] + params["width"])
    result[:, rows, columns] = np.tile(levels, channels // 3) if channels % 3 == 0 else levels[0]
    return result


def flip(transform, sample, params, white):
    return np.array([np.fliplr(frame) for frame in sample]) if params["flip"] else sample


def rotate90(transform, sample, params, white):
    return np.array([np.rot90(frame, params["turns"]) for frame in sample])


def on_rgb_frames(function):
    def on_sample(transform, sample, params, white):
        result = np.empty_like(sample)
        for frame in range(len(sample)):
            for red in range(0, sample.shape[3], 3):
                rgb = sample[frame, ..., red : red + 3] / white
                result[frame, ..., red : red + 3] = function(rgb, params) * white
        return result

    return on_sample


@on_rgb_frames
def grayscale(rgb, params):
    return color.gray2rgb(color.rgb2gray(rgb)) if params["gray"] else rgb


@on_rgb_frames
def color_jitter(rgb, params):
    def blend(gray, factor):
        return np.clip(factor * rgb + (1 - factor) * gray, 0, 1)

    rgb = blend(0, params["brightness"])
    rgb = blend(color.rgb2gray(rgb).mean(), params["contrast"])
    rgb = blend(color.rgb2gray(rgb)[..., None], params["saturation"])
    hsv = color.rgb2hsv(rgb)
    hsv[..., 0] = (hsv[..., 0] + params["hue"]) % 1
    return color.hsv2rgb(hsv)


@on_rgb_frames
def random_conv(rgb, params):
    channels = np.moveaxis(rgb, 2, 0) - 0.5
    sums = [
        sum(ndimage.correlate(x, k, mode="constant") for x, k in zip(channels, own, strict=True))
        for own in params["weights"].astype(np.float64)
    ]
    return np.clip(np.stack(sums, 2) + 0.5, 0, 1)


def intensity(transform, sample, params, white):
    scaled = sample * float(params["factor"])
    return scaled if white == 1 else np.clip(scaled, 0, 255)


def _params_of(index, params):
    prefix = f"{index}/"
    return {key.removeprefix(prefix): x for key, x in params.items() if key.startswith(prefix)}


def compose(transform, sample, params, white):
    for index, part in enumerate(transform.transforms):
        sample = expected(part, sample, _params_of(index, params), white)
    return sample


def one_of(transform, sample, params, white):
    index = params["choice"]
    return expected(transform.transforms[index], sample, _params_of(index, params), white)


REFERENCES = {
    augment.Crop: crop,
    augment.Translate: translate,
    augment.Cutout: cutout,
    augment.Flip: flip,
    augment.Rotate90: rotate90,
    augment.Grayscale: grayscale,
    augment.ColorJitter: color_jitter,
    augment.RandomConv: random_conv,
    augment.Intensity: intensity,
    augment.Identity: lambda transform, sample, params, white: sample,
    augment.Compose: compose,
    augment.OneOf: one_of,
}


def expected(transform, sample, params, white):
    return REFERENCES[type(transform)](transform, sample, params, white)


def expected_batch(transform, images, params):
    """Return the float64 results for `[sample, stack, height, width, channel]`."""
    white = 1 if images.dtype.kind == "f" else 255
    samples = [
        expected(transform, sample, {k: v[i] for k, v in params.items()}, white)
        for i, sample in enumerate(images.astype(np.float64))
    ]
    return np.array(samples)
