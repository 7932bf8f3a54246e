"""Normalising observations, plain or nested."""

from typing import Any, overload

from numpy.typing import NDArray

from vecprep._arrays import tree
from vecprep._arrays.types import AnyBatch, ArrayLike, ArrayT, DType, Keys, NestT, Numbers
from vecprep._core import core_of, shape_specs
from vecprep._core.moments import DecayPer
from vecprep._core.normalizer import NormalizerCore, OnNonfinite
from vecprep._core.options import Shape
from vecprep._core.settings import FixedSetting, refused
from vecprep._ops.normalization import EpsilonMode
from vecprep.stats._report import Report, examine
from vecprep.stats._running import BackedByCore, RunningMeanStd, public_stats


class Normalizer(BackedByCore[NormalizerCore]):
    """Learns the mean and variance of batches, and normalises them.

        out = clip((x - mean) / sqrt(var + epsilon), -clip, clip)

    A batch is an array, a tensor on any device, or dicts and tuples of them, and comes back as the
    same kind. NaN and inf never enter the statistics; in the output NaN stays and inf is clipped.
    Nor do the masked values of a masked array, whose result has the same mask.

    Args:
        shape: The shape of one sample, or dicts and tuples of shapes. None takes it from the first
            batch, which then has one sample axis. Later batches may have any number.
        clip: The bound on the output, or None.
        epsilon: Keeps the denominator above 0.
        epsilon_mode: The denominator: `"var"` is `sqrt(var + epsilon)`, `"std"` is
            `std + epsilon`, and `"floor"` is `sqrt(max(var, epsilon))`.
        center: False only scales.
        channel_axis: Keeps one statistic a channel. It is counted on a batch with one sample axis:
            1 or -3 for channels first, -1 for channels last. Vectors in a nested batch keep one
            statistic an element.
        decay: See `RunningMeanStd`.
        decay_per: See `RunningMeanStd`.
        keys: The entries of a nested batch to normalise, such as `"robot/joints"`. The rest pass
            through untouched, and so does an entry named `action_mask` that is not listed here.
        update_first: False normalises a batch with the statistics from before it.
        on_nonfinite: What learning from NaN or inf does: `"warn"` once for each key, `"raise"`
            before anything changes, or `"ignore"`.
        dtype: The dtype of the output; None is float32.

    The keyword arguments can be read as attributes, and are fixed.

    Examples:
        >>> import numpy as np
        >>> normalizer = Normalizer(keys="speed")
        >>> normalizer({"speed": np.array([10.0, 30.0]), "gear": np.array([1, 2])})
        {'speed': array([-1.,  1.], dtype=float32), 'gear': array([1, 2])}
        >>> normalizer.denormalize({"speed": np.array([0.5])})
        {'speed': array([25.], dtype=float32)}
    """

    clip = FixedSetting[float | None]()
    epsilon = FixedSetting[float]()
    epsilon_mode = FixedSetting[EpsilonMode]()
    center = FixedSetting[bool]()
    channel_axis = FixedSetting[int | None]()
    decay = FixedSetting[float | None]()
    decay_per = FixedSetting[DecayPer]()
    keys = FixedSetting[list[str] | None]()
    update_first = FixedSetting[bool]()
    on_nonfinite = FixedSetting[OnNonfinite]()
    dtype = FixedSetting[str]()
    shape = refused("shape", "see stats.shape, and make a new one for another")

    def __init__(
        self,
        shape: Shape | None = None,
        *,
        clip: float | None = 10.0,
        epsilon: float = 1e-8,
        epsilon_mode: EpsilonMode = "var",
        center: bool = True,
        channel_axis: int | None = None,
        decay: float | None = None,
        decay_per: DecayPer = "update",
        keys: Keys | None = None,
        update_first: bool = True,
        on_nonfinite: OnNonfinite = "warn",
        dtype: DType | None = None,
    ) -> None:
        self._core = NormalizerCore(
            shape, clip=clip, epsilon=epsilon, epsilon_mode=epsilon_mode, center=center,
            channel_axis=channel_axis, decay=decay, decay_per=decay_per, keys=keys,
            update_first=update_first, on_nonfinite=on_nonfinite, dtype=dtype,
        )  # fmt: skip

    @overload
    def __call__(
        self, batch: ArrayT, mask: ArrayLike | None = None, out: ArrayT | None = None
    ) -> ArrayT: ...
    @overload
    def __call__(
        self, batch: Numbers, mask: ArrayLike | None = None, out: NDArray[Any] | None = None
    ) -> NDArray[Any]: ...
    @overload
    def __call__(
        self, batch: NestT, mask: ArrayLike | None = None, out: NestT | None = None
    ) -> NestT: ...
    def __call__(self, batch: Any, mask: Any = None, out: Any = None) -> Any:
        """Learn from a batch, or from where `mask` is True, and normalise all of it."""
        core = self._core
        return core.run(batch, core.caller.on, mask, out, core.caller)

    @overload
    def normalize(self, batch: ArrayT, out: ArrayT | None = None) -> ArrayT: ...
    @overload
    def normalize(self, batch: Numbers, out: NDArray[Any] | None = None) -> NDArray[Any]: ...
    @overload
    def normalize(self, batch: NestT, out: NestT | None = None) -> NestT: ...
    def normalize(self, batch: Any, out: Any = None) -> Any:
        """Normalise a batch without learning from it."""
        return self._core.run(batch, False, None, out)

    @overload
    def denormalize(self, batch: ArrayT) -> ArrayT: ...
    @overload
    def denormalize(self, batch: Numbers) -> NDArray[Any]: ...
    @overload
    def denormalize(self, batch: NestT) -> NestT: ...
    def denormalize(self, batch: Any) -> Any:
        """Turn normalised values back, with no clipping."""
        return self._core.denormalize(batch)

    def update(self, batch: AnyBatch, mask: ArrayLike | None = None) -> None:
        """Learn from a batch, or from where `mask` is True."""
        self._core.update(batch, mask)

    def select(self, keys: Keys) -> "Normalizer":
        """Return a normaliser for only some entries, which shares their statistics with this one.

        Args:
            keys: One key, such as `"actor"`, whose value the result then takes bare. Or a list of
                keys, which keeps the nesting and passes the other entries through.

        Examples:
            >>> normalizer = Normalizer()
            >>> normalizer.update({"actor": [[0.0], [4.0]], "critic": [[0.0], [9.0]]})
            >>> normalizer.select("actor").normalize([[6.0]])
            array([[2.]], dtype=float32)
        """
        core, statistics = self._core, self._statistics()
        if not statistics:
            raise ValueError("there is nothing to select: this normaliser has seen no batch")
        paths = tree.select(statistics, tree.check_keys(keys))
        spec = tree.map_leaves(lambda path, shape: shape if path in paths else None, core.spec)
        root = str(keys) if isinstance(keys, str | int) else ""
        chosen = {path.removeprefix(root).removeprefix("/"): statistics[path] for path in paths}
        spec, settings = shape_specs.subtree(spec, root), core.settings()
        settings["keys"] = None if "" in chosen else list(chosen)
        if "" in chosen and len(spec) < 2:  # in a nest, a vector has no channels
            settings["channel_axis"] = None
        selected = Normalizer(**settings)
        selected._fill((spec, chosen, core.frozen, core.caller.on))
        return selected

    def freeze(self, features: Any = None) -> None:
        """Stop learning, altogether or for some features. Several calls add up.

        Args:
            features: An index, slice or mask into the statistics; for a nested batch, a dict of
                those by key, where None stands for all features of that key.
        """
        self._core.freeze(features)

    def unfreeze(self) -> None:
        """Resume learning, after `freeze` or `load_normalizer`."""
        self._core.unfreeze()

    @property
    def frozen(self) -> bool:
        """Whether `freeze()` has stopped all learning."""
        return self._core.frozen

    @property
    def stats(self) -> Any:
        """A `RunningMeanStd` for each entry, nested like a batch. None until the shape is known."""
        return shape_specs.fill(self._core.spec, self._statistics())

    def report(self, batch: AnyBatch | None = None) -> Report:
        """Check the statistics' health and, given a batch, how it differs. Nothing is learned.

        Examples:
            >>> normalizer = Normalizer()
            >>> normalizer.update([[0.0, 7.0], [2.0, 7.0]])
            >>> print(normalizer.report([[40.0, 7.0], [2.0, 7.0]]))
            2 samples; constant: 1; 25.0% clipped; largest drift +20 std in feature 0
        """
        entries = self._core.entries
        if not entries:
            raise ValueError("there is nothing to report: this normaliser has seen no batch")
        arrays, masks = ({}, {}) if batch is None else self._core.check(batch, None)
        scaling = self._core.scaling
        return Report(
            {p: examine(e, scaling, arrays.get(p), masks.get(p)) for p, e in entries.items()}
        )

    def _statistics(self) -> dict[str, RunningMeanStd]:
        return {path: public_stats(moments) for path, moments in self._core.statistics().items()}

    def _contents(self) -> Any:
        core = self._core
        return core.spec, self._statistics(), core.frozen, core.caller.on

    def _fill(self, contents: Any) -> None:
        spec, statistics, self._core.frozen, self._core.caller.on = contents
        if statistics:
            self._core.set_shapes(spec)
            self._core.share_statistics({path: core_of(x) for path, x in statistics.items()})
