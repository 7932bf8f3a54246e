"""Image transforms for batches of frames, with a draw for each sample."""

from vecprep._batch.layout import Layout as Layout
from vecprep.augment._colors import ColorJitter, Grayscale, Intensity, RandomConv
from vecprep.augment._combine import Compose, OneOf
from vecprep.augment._combine import TransformLike as TransformLike
from vecprep.augment._contact_sheet import contact_sheet
from vecprep.augment._geometry import Crop, Cutout, Flip, Identity, Rotate90, Translate
from vecprep.augment._params import Param, Params
from vecprep.augment._planning import Draws as Draws
from vecprep.augment._planning import Jobs as Jobs
from vecprep.augment._transform import Transform
from vecprep.pickles import Record, keep_loadable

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
    "Transform",
    "Translate",
    "contact_sheet",
]

keep_loadable(f"{__name__}._color_jitter", ColorJitter=ColorJitter)
keep_loadable(f"{__name__}._cutout", Cutout=Cutout)
keep_loadable(f"{__name__}._draws", Params=Params, Stream=Record)
keep_loadable(f"{__name__}._grayscale", Grayscale=Grayscale)
keep_loadable(f"{__name__}._layout", Layout=Record)
keep_loadable(f"{__name__}._plan", Plan=Record)
keep_loadable(f"{__name__}._random_conv", RandomConv=RandomConv)
keep_loadable(f"{__name__}._transform", Identity=Identity)
keep_loadable(f"{__name__}._turn", Flip=Flip, Rotate90=Rotate90)
keep_loadable(f"{__name__}._window", Crop=Crop, Translate=Translate)
