"""Where each algorithm reads its hyperparameters, and setting them there while it runs."""

# ruff: noqa: SLF001

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

from vecprep.rllib import _ray

_OF_ALL = ("lr", "gamma", "grad_clip")
_OF_ACTOR_CRITICS = (*_OF_ALL, "entropy_coeff", "vf_loss_coeff")
_SAC_OPTIMIZERS = {"actor_lr": ("policy",), "critic_lr": ("qf", "qf_twin"), "alpha_lr": ("alpha",)}
# APPO's config has a lambda_ too, which nothing reads.
USED_BY = {
    "PPO": (*_OF_ACTOR_CRITICS, "clip_param", "lambda_"),
    "APPO": (*_OF_ACTOR_CRITICS, "clip_param", "tau"),
    "IMPALA": _OF_ACTOR_CRITICS,
    "SAC": (*_OF_ALL, "tau", *_SAC_OPTIMIZERS),
    "DQN": (*_OF_ALL, "tau"),
}


class Value(NamedTuple):
    """A hyperparameter for the next iteration."""

    number: float
    factor: float | None = None
    """For a relative schedule: the factor on each module's and optimizer's configured value."""

    def scaled(self, own: float | None) -> float:
        """Return the number for a module, given its configured override or None."""
        return self.number if own is None or self.factor is None else own * self.factor


def fields_of(family: str, name: str) -> tuple[str, ...]:
    """Return the entries of a config that a hyperparameter stands for."""
    return tuple(_SAC_OPTIMIZERS) if (family, name) == ("SAC", "lr") else (name,)


def module_values(config: Any, name: str) -> dict[str, Any]:
    """Return the value of each module that has one of its own."""
    return {
        module_id: overrides[key]
        for module_id, overrides in config.algorithm_config_overrides_per_module.items()
        for key in {name, name.rstrip("_")} & overrides.keys()
    }


def check_free(config: Any, name: str, relative: bool) -> None:
    """Require that the config has no schedule or per-module override for a value."""
    modules = module_values(config, name)
    for value in (getattr(config, name), *modules.values()):
        if isinstance(value, list | tuple):
            raise ValueError(
                f"config.{name} is already a schedule of RLlib's, {value}: "
                "set it to one number, or leave it to RLlib"
            )
    _ray.need(config, "_torch_lr_scheduler_classes")
    if name.endswith("lr") and config._torch_lr_scheduler_classes:
        raise ValueError(
            "the config's _torch_lr_scheduler_classes already drive the learning rate: "
            f"remove them, or the schedule for {name}"
        )
    if modules and not relative:
        raise ValueError(
            f"module {next(iter(modules))!r} has a {name} of its own, and the callback would "
            "replace it: remove it from algorithm_config_overrides_per_module, or use "
            "ScheduleCallback.of(relative=True, ...)"
        )


def set_values(algorithm: Any, family: str, values: Mapping[str, Value]) -> None:
    _ray.on_learners(algorithm, partial(_set_on_learner, family=family, values=values))
    if "gamma" in values:
        set_field(algorithm.config, "gamma", values["gamma"].number)  # for n-step replay


def set_field(config: Any, name: str, number: float | None) -> None:
    """Change a config, frozen or not."""
    _ray.need(config, name)
    object.__setattr__(config, name, number)


def _set_on_learner(learner: Any, family: str, values: Mapping[str, Value]) -> None:
    for name, value in values.items():
        if name.endswith("lr"):
            _set_rates(learner, name, value)
            if value.factor is not None:
                continue  # a module that is added later takes its own rate from the config
        own = module_values(learner.config, name)
        for field in fields_of(family, name):
            set_field(learner.config, field, value.number)
        for module_id in list(learner.module.keys()):
            number = value.scaled(own.get(module_id))
            config = learner.config.get_config_for_module(module_id)
            if module_id not in own or own[module_id] is not None:  # None: no clipping
                for field in fields_of(family, name):
                    set_field(config, field, number)
            if name == "entropy_coeff":
                _ray.need(learner, "entropy_coeff_schedulers_per_module")
                learner.entropy_coeff_schedulers_per_module[module_id] = _ray.Scheduler(number)
        if family == "PPO" and name in ("gamma", "lambda_"):
            for estimator in _ray.advantage_estimators(learner, name):
                set_field(estimator, name, value.number)


def _set_rates(learner: Any, name: str, value: Value) -> None:
    _ray.need(learner, "_optimizer_lr_schedules", "_named_optimizers")
    _ray.need(learner, "_get_optimizer_lr", "_set_optimizer_lr")
    endings = tuple(f"_{role}" for role in _SAC_OPTIMIZERS.get(name, ())) or ""
    found = {key: each for key, each in learner._named_optimizers.items() if key.endswith(endings)}
    if not found:
        raise ValueError(
            f"{name} drives none of this learner's optimizers, {list(learner._named_optimizers)}; "
            "schedule lr, which drives them all"
        )
    schedules = learner._optimizer_lr_schedules
    for optimizer in found.values():
        # Prefer the configured rate to the optimizer's, which a restore may have overwritten.
        if "vecprep_own_rate" not in vars(optimizer):
            own = schedules.get(optimizer)
            rate = own.get_current_value() if own else learner._get_optimizer_lr(optimizer)
            optimizer.vecprep_own_rate = float(rate)
        number = value.scaled(optimizer.vecprep_own_rate)
        schedules[optimizer] = _ray.Scheduler(number)
        learner._set_optimizer_lr(optimizer, number)
