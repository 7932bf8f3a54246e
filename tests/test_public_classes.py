"""What an editor offers on each public object, and what assigning to it does."""

import importlib
import inspect
import typing

import numpy as np
import pytest
import torch

from tests.released.pieces import RECIPES
from tests.test_architecture import PACKAGES
from tests.wrappers.test_functions import CASES, acting, ours
from vecprep import Normalizer, augment, nn, replay, wrappers
from vecprep._core.layers import layers_of

PUBLIC = {
    value
    for package in PACKAGES
    for module in [importlib.import_module(f"vecprep.{package}")]
    for value in map(vars(module).get, module.__all__)
    if inspect.isclass(value) and not issubclass(value, dict | tuple) and package != "rllib"
}


@pytest.fixture(scope="module")
def objects():
    """One object of each public class."""
    made = [recipe.make() for name, recipe in RECIPES.items() if not name.startswith("synced")]
    made += [ours(case, acting(case[1])) for case in CASES.values()]
    made.append(wrappers.NumpyToTorch(wrappers.RecordEpisodeStatistics(made[-1])))
    made += [augment.ToFloat(), nn.SkrlScaler(2)]
    return {type(x): x for each in made for x in layers_of(each) if type(x) in PUBLIC}


def arguments_of(cls):
    """Return the names of a constructor's arguments, with those of `**options`."""
    names = []
    for name, parameter in inspect.signature(cls.__init__).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            names += typing.get_args(parameter.annotation)[0].__annotations__
        elif name != "self":
            names.append(name)
    return names


each_class = pytest.mark.parametrize(
    "cls",
    sorted((c for c in PUBLIC if c.__name__ not in ("Transform", "Health")), key=str),
    ids=lambda cls: cls.__name__,
)


@each_class
def test_assigning_a_setting_is_never_ignored(objects, cls):
    """No setting can be this value, so an assignment that is looked at must raise."""
    # Gymnasium and torch own these attributes, and a user may replace an env or a normaliser.
    theirs = {"env"} | ({"in_features", "out_features"} if cls is nn.PopArt else set())
    theirs |= {f"{of}{to}_space" for of in ("", "single_") for to in ("observation", "action")}
    for name in set(arguments_of(cls)) - theirs:
        with pytest.raises((AttributeError, TypeError, ValueError), match=name):
            setattr(objects[cls], name, object())


@each_class
def test_an_editor_offers_only_documented_members(objects, cls):
    foreign = [base for base in cls.__mro__ if not base.__module__.startswith("vecprep")]
    inherited = {name for base in foreign for name in dir(base)} | {"env", "weight", "bias"}
    if issubclass(cls, torch.nn.Module):
        inherited |= {*vars(torch.nn.Linear(1, 1))}
    own = {*dir(cls), *vars(objects[cls])} - inherited - {*arguments_of(cls)}
    for name in (name for name in own if name[0] != "_"):
        member = inspect.getattr_static(cls, name, None)
        text = inspect.getdoc(getattr(cls, name)) if member is not None else None
        assert text or name in inspect.getdoc(cls), name
        assert not (text or "").startswith("Internal"), name


def test_settings_can_be_read_and_set_to_their_own_value():
    module = nn.Normalize(2, clip=3.0, decay=0.5)
    for holder in module, module.normalizer:
        holder.clip = np.float64(3.0)
        assert (holder.clip, holder.decay, holder.epsilon_mode) == (3, 0.5, "var")
    with pytest.raises(AttributeError, match="decay is fixed: make a new RunningMeanStd"):
        module.normalizer.stats.decay = 0.9


def test_a_setting_that_is_read_is_a_copy():
    buffer, normalizer = replay.ReplayBuffer(1, 9, frame_stack={"a": 2}), Normalizer(keys="a")
    buffer.frame_stack["a"] = 4
    normalizer.keys.append("b")
    assert (buffer.frame_stack, normalizer.keys) == ({"a": 2}, ["a"])


@pytest.mark.parametrize(
    ("obj", "name"), [(nn.Normalize(2), "frozen"), (augment.Crop(), "transform_numpy")]
)
def test_other_assignments_that_would_change_nothing_raise(obj, name):
    with pytest.raises(AttributeError, match=name):
        setattr(obj, name, print)


def test_a_stored_subclass_keeps_an_attribute_that_has_a_settings_name():
    module = nn.Normalize(2)
    module.__setstate__({**module.__getstate__(), "shape": (1, 2), "clip": "mine"})
    module.shape += (3,)
    assert (module.shape, module.clip) == ((1, 2, 3), "mine")
