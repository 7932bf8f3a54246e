"""Transforms that extend vecprep in ways that only releases up to 0.2.0 allow.

The pickles in `0.2.0/overriding/` name this module, which later releases refuse to import. Those
in `by_value/` hold the classes themselves, as cloudpickle writes them into RLlib's checkpoints.
"""

from vecprep.augment import Compose, Crop, Flip, Transform


class OwnApply(Crop):
    def apply(self, images, params, out=None, *, keys=None):
        return 255 - super().apply(images, params, out, keys=keys)


class OwnCall(Crop):
    def __call__(self, images, out=None, *, keys=None):
        return 255 - super().__call__(images, out, keys=keys)


class OwnCenter(Crop):
    def center(self, images, out=None, *, keys=None):
        return 255 - super().center(images, out, keys=keys)


class OwnSample(Flip):
    def sample(self, images, *, keys=None):
        return {"flip": ~super().sample(images, keys=keys)["flip"]}


class OnlyCall(Transform):
    def __call__(self, images, out=None, *, keys=None):
        return 255 - images


class SkipsInit(Transform):
    def __init__(self, level):
        self.level = level

    def transform_numpy(self, images, params):
        return images.clip(max=self.level)


def _with_own_center():
    crop = Crop(2, seed=0)
    crop.center = abs
    return crop


TRANSFORMS = {
    "apply": lambda: OwnApply(2, seed=0),
    "call": lambda: OwnCall(2, seed=0),
    "center": lambda: OwnCenter(2, seed=0),
    "sample": lambda: OwnSample(seed=0),
    "instance": _with_own_center,
    "only_call": OnlyCall,
    "skips_init": lambda: SkipsInit(100),
    "apply_in_compose": lambda: Compose(Flip(), OwnApply(2), seed=0),
}
