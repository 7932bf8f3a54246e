"""Image transforms for batches of frames, with a draw for each sample."""

from vecprep._arrays.layout import Layout as Layout
from vecprep._core.augment.plan import Param
from vecprep.augment._colors import ColorJitter, Grayscale, Intensity, RandomConv
from vecprep.augment._combine import Compose, OneOf
from vecprep.augment._combine import TransformLike as TransformLike
from vecprep.augment._contact_sheet import contact_sheet
from vecprep.augment._geometry import Crop, Cutout, Flip, Identity, Rotate90, Translate
from vecprep.augment._params import Params as Params
from vecprep.augment._to_float import ToFloat
from vecprep.augment._transform import Transform

__all__ = [
    "ColorJitter",
    "Compose",
    "Crop",
    "Cutout",
    "Flip",
    "Grayscale",
    "Identity",
    "Intensity",
    "OneOf",
    "Param",
    "RandomConv",
    "Rotate90",
    "ToFloat",
    "Transform",
    "Translate",
    "contact_sheet",
]
