"""Image transforms for batches of frames, with a draw for each sample."""

from vecprep.augment._combine import Compose, OneOf
from vecprep.augment._cutout import Cutout
from vecprep.augment._transform import Identity, Transform
from vecprep.augment._window import Crop, Translate

__all__ = ["Compose", "Crop", "Cutout", "Identity", "OneOf", "Transform", "Translate"]
