"""Turning another library's statistics into a `Normalizer`."""

import os
import warnings
from typing import Any, Unpack

import numpy as np

from vecprep._arrays.checks import check_choice, listing
from vecprep._arrays.tree import flatten, where
from vecprep._core.options import NormalizerOptions
from vecprep._ops.table import LARGEST
from vecprep._persistence.saved import reporting_damage
from vecprep.state._objects import choose
from vecprep.state.foreign._checkpoint import read_checkpoint
from vecprep.state.foreign._choice import choose_default
from vecprep.state.foreign._libraries import LIBRARIES, Found, Library, Recipe, find_statistics
from vecprep.state.foreign._search import Budget, Node
from vecprep.stats import Normalizer

_LARGEST_VAR = LARGEST**2


def import_normalizer(
    source: object,
    *,
    library: Library | None = None,
    name: str | None = None,
    **options: Unpack[NormalizerOptions],
) -> Normalizer:
    """Build a `Normalizer` whose `normalize` gives the output of another library's.

    No code in a file is run. Reward statistics give a normaliser that only scales.

    Args:
        source: A file, a state dict or a live object (a normaliser, or the wrapper stack, model or
            agent that holds one) of Stable-Baselines3, Gymnasium, rl_games, rsl_rl or skrl.
        library: `"sb3"`, `"gymnasium"`, `"rl_games"`, `"rsl_rl"` or `"skrl"`; None recognises it.
        name: Which statistics: their path, or a part that singles it out. None takes those of the
            policy's observations, and where there are none, warns of what it takes.
        **options: Arguments of `Normalizer` that replace the imported ones. Torch checkpoints
            hold no `clip` or `epsilon`, so pass those if the run's were not the defaults.

    Raises:
        ValueError: The source is unknown, damaged or ambiguous, or the file would run code.

    Examples:
        >>> import numpy as np
        >>> state = {"running_mean": [10.0], "running_variance": [4.0], "current_count": 100}
        >>> import_normalizer(state).normalize(np.array([[12.0], [99.0]]))  # skrl clips at 5
        array([[1.],
               [5.]], dtype=float32)
    """
    if library is not None:
        check_choice("library", library, LIBRARIES)
    Normalizer(**options)  # a wrong option is not the source's fault
    label, found = find_in(source)
    if library is not None:
        others = listing(f"{key} ({entry.writer})" for key, entry in found.items())
        found = {key: entry for key, entry in found.items() if entry.may_be_from(library)}
        if not found:
            raise ValueError(f"{label} holds no statistics of {library}; it has {others}")
    chosen = choose_default(found, label) if name is None else choose(found, name, label)
    return build(found[chosen], f"{chosen!r} in {label}", library, dict(options))


def find_in(source: Any) -> tuple[str, dict[str, Found]]:
    """Return a source's label for errors, and its statistics. Raise if it has none."""
    is_path = isinstance(source, str | os.PathLike)
    label = str(source) if is_path else f"the {type(source).__name__}"
    root = Node(read_checkpoint(source) if is_path else source, Budget(label))
    found = find_statistics(root)
    if not found:
        raise ValueError(
            f"{label} holds no statistics of {', '.join(LIBRARIES)}; it has {listing(root.fields)}"
        )
    return label, found


def build(found: Found, what: str, library: str | None, options: dict[str, Any]) -> Normalizer:
    """Read and check statistics that were found."""
    with reporting_damage(what):
        try:
            return _from_recipe(found.read(found.library or library), what, options)
        except (ValueError, RuntimeError, ZeroDivisionError) as error:
            raise ValueError(f"cannot import {what}: {error}") from error


def _from_recipe(recipe: Recipe, what: str, options: dict[str, Any]) -> Normalizer:
    settings = recipe.settings | options
    moments = recipe.moments if isinstance(recipe.moments, dict) else {"": recipe.moments}
    moments = {str(key): value for key, value in moments.items()}
    shapes: Any = {key: mean.shape for key, (mean, _, _) in moments.items()}
    if isinstance(recipe.moments, dict):
        settings = {"keys": list(shapes), **settings}  # other entries pass through, as they did
    else:
        shapes = shapes[""]
    normalizer = Normalizer(settings.pop("shape", shapes), **settings)
    for key, stats in flatten(normalizer.stats).items():
        mean, var, count = moments[key]
        if (overflowed := var > _LARGEST_VAR).any():
            features = [i[0] if len(i) == 1 else tuple(i) for i in np.argwhere(overflowed).tolist()]
            warnings.warn(
                f"the variance of {what}{where(key)} has overflowed in feature "
                f"{listing(features)}, which is normalised to 0, as it was by its writer",
                stacklevel=4,
            )
            var = np.where(overflowed, _LARGEST_VAR, var)
        stats.mean, stats.var, stats.count = mean, var, 0 if count is None else count
        if recipe.frozen or count is None:  # without a count, one batch would replace them
            normalizer.freeze()
    return normalizer
