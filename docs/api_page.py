"""Write docs/api.md: every public name, with its signature and its docstring's first line."""

import importlib
import inspect
from pathlib import Path
from typing import is_typeddict

import vecprep

PAGE = Path(__file__).with_name("api.md")
PACKAGES = ["wrappers", "stats", "augment", "schedules", "replay", "replay.demos", "state"]
PACKAGES += ["nn", "envs", "rllib"]
IN_THE_INTRODUCTION = {"state_dict", "load_state_dict", "autoreset_mode", "func"}

INTRODUCTION = """\
<!-- Written by `make api`. Edit the docstrings, or docs/api_page.py. -->
# API reference

These are the public names; all others are private. `help(name)` and [Docstrings](docstrings.md)
explain the arguments. A program that follows the manual keeps working: a release breaks one only
where users gain by it, and `CHANGELOG.md` then has the step to upgrade.

- Settings can be read as attributes, such as `normalizer.clip`. Assigning one either takes effect,
  as with `gamma`, or raises.
- Objects with state have `state_dict()` and `load_state_dict(state)`.
- What a class inherits, from Gymnasium, torch, RLlib or a class on this page, is not repeated.
- `**options` and the like pass settings on, as from `NormalizeObservation` to its `Normalizer`.
"""


def signature(function):
    """Return the parameters as one types them: with defaults, without `self` or annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters)).replace("'", '"')


def summary(thing):
    return inspect.getdoc(thing).splitlines()[0]


def heading(name, thing):
    """Return how a public name is called, or for a typed dict its keys."""
    if is_typeddict(thing):
        return f"**`{name}`**`{{{', '.join(thing.__annotations__)}}}`"
    if inspect.isclass(thing) and issubclass(thing, dict):
        return f"**`{name}`**"
    if hasattr(thing, "of"):  # RLlib takes a callback's class, which `of` configures
        return f"**`{name}.of`**`{signature(thing.__init__)}`"
    return f"**`{name}`**`{signature(thing)}`"


def members(cls):
    """Return the call and the summary of each public method and property that vecprep defines."""
    ours = [base for base in cls.__mro__ if base.__module__.startswith("vecprep")]
    inherited = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    left_out = inherited | IN_THE_INTRODUCTION | {"of"}
    settings = {name for base in ours for name in inspect.signature(base.__init__).parameters}
    found = {}
    for name in dict.fromkeys(name for base in ours for name in vars(base)):
        if name not in ("__call__", "__len__") and (name.startswith("_") or name in left_out):
            continue
        member = getattr(cls, name)
        if inspect.isroutine(member):
            found[name + signature(member)] = summary(member)
        elif isinstance(member, property) and name not in settings:
            found[name] = summary(member)
    # A property that only raises is there to point a mistaken caller to the right name.
    return {call: text for call, text in found.items() if not text.startswith("Raises:")}


def entry(name, thing, public, described):
    """Return a name's lines. A member that is in `described` is only named."""
    lines = [f"- {heading(name, thing)}: {summary(thing)}"]
    if not inspect.isclass(thing):
        return lines
    bases = [base for base in thing.__mro__[1:] if base in public]
    inherited, repeated = {call for base in bases for call in members(base)}, []
    for call, text in members(thing).items():
        if call in inherited:
            continue
        if (call, text) in described:
            repeated.append(f"`{call.partition('(')[0]}`")
        else:
            described.add((call, text))
            lines.append(f"    - `{call}`: {text}")
    if repeated:
        lines.append(f"    - As above: {', '.join(repeated)}.")
    return lines


def page():
    lines, listed, described = [INTRODUCTION], [], set()
    for module in [*(importlib.import_module(f"vecprep.{name}") for name in PACKAGES), vecprep]:
        named = {name: getattr(module, name) for name in module.__all__}
        named = {name: thing for name, thing in named.items() if not inspect.ismodule(thing)}
        lines += [f"## {module.__name__}\n"]
        if again := [f"`{name}`" for name, thing in named.items() if thing in listed]:
            lines += [f"From above: {', '.join(again)}.\n"]
        new = {name: thing for name, thing in named.items() if thing not in listed}
        listed += new.values()
        bases = {base for thing in new.values() for base in getattr(thing, "__mro__", ())[1:]}
        for name in sorted(new, key=lambda name: new[name] not in bases):  # base classes first
            lines += entry(name, new[name], listed, described)
        lines += [""]
    return "\n".join(lines)


if __name__ == "__main__":
    PAGE.write_text(page())
