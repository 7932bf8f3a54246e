"""Image transforms for batches of frames, with a draw for each sample."""

from vecprep.augment._color_jitter import ColorJitter
from vecprep.augment._combine import Compose, OneOf
from vecprep.augment._contact_sheet import contact_sheet
from vecprep.augment._cutout import Cutout
from vecprep.augment._grayscale import Grayscale
from vecprep.augment._random_conv import RandomConv
from vecprep.augment._transform import Identity, Transform
from vecprep.augment._turn import Flip, Rotate90
from vecprep.augment._window import Crop, Translate

__all__ = [
    "ColorJitter",
    "Compose",
    "Crop",
    "Cutout",
    "Flip",
    "Grayscale",
    "Identity",
    "OneOf",
    "RandomConv",
    "Rotate90",
    "Transform",
    "Translate",
    "contact_sheet",
]
