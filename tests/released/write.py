"""Store what a release stores: `python -m tests.released.write 0.2.0`, run on that release.

Names of parts may follow, to write only those. Files that have been committed never change.
"""

import pickle
import shutil
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import torch

sys.path.append("examples")

import vecprep
from tests.released import algorithm, runs
from tests.released.pieces import IMAGES, RECIPES, begin, holder, plain, use_after
from tests.released.results import write_results
from tests.rllib.cluster import local_cluster


def write_objects(release):
    for folder in ("pickles", "modules", "states"):
        (release / folder).mkdir(parents=True)
    results, state_dicts, own_state_dicts = {}, {}, {}
    for name, recipe in RECIPES.items():
        made, first = begin(name)
        (release / f"pickles/{name}.pickle").write_bytes(pickle.dumps(made))
        if isinstance(made, torch.nn.Module):
            torch.save(made, release / f"modules/{name}.pt")
        results[name] = {"first": first, "second": plain(recipe.use(made))}

        made, _ = begin(name)  # anew, since the tensors of torch's state dicts are views
        if hasattr(made, "state_dict"):
            own = own_state_dicts[name] = made.state_dict()
            loaded = use_after(name, lambda new, own=own: new.load_state_dict(own))
            results[name]["loaded_by_method"] = loaded
        try:
            state_dicts[name] = vecprep.state_dict(holder(made))
        except TypeError:  # it has no state
            continue
        vecprep.save(holder(made), file := release / f"states/{name}.safetensors")
        results[name]["loaded"] = use_after(name, partial(vecprep.load, path=file))
    torch.save(state_dicts, release / "state_dicts.pt")
    torch.save(own_state_dicts, release / "own_state_dicts.pt")
    write_results(release, results)


def write_overriding(release):
    from ray import cloudpickle

    from tests.released import overriding

    (release / "overriding/by_value").mkdir(parents=True)
    cloudpickle.register_pickle_by_value(overriding)
    for name, make in overriding.TRANSFORMS.items():
        (transform := make())(IMAGES)
        (release / f"overriding/{name}.pickle").write_bytes(pickle.dumps(transform))
        (release / f"overriding/by_value/{name}.pickle").write_bytes(cloudpickle.dumps(transform))


@contextmanager
def few_units():
    """Start all but 16 units of each layer at 0. They never learn, so a run's files compress."""

    def cut(initialise):
        def initialise_few(weight, *args, **kwargs):
            initialise(weight, *args, **kwargs).data[16:] = 0
            return weight

        return initialise_few

    names = ("orthogonal_", "kaiming_uniform_", "xavier_uniform_", "uniform_")
    cuts = {name: cut(getattr(torch.nn.init, name)) for name in names}
    with mock.patch.multiple(torch.nn.init, **cuts):
        yield


def write_folder(release, name, start, resume):
    """Archive what `start` leaves in a folder, and store what `resume` then gives."""
    with tempfile.TemporaryDirectory() as folder:
        with few_units():
            start(Path(folder))
        shutil.make_archive(release / name, "xztar", folder)
        write_results(release, resume(Path(folder)), name)


def start_algorithm(name, folder):
    trained = algorithm.CONFIGS[name]().build_algo()
    for _ in range(algorithm.ITERATIONS):
        trained.train()
    trained.save_to_path(folder)
    trained.stop()


def resume_algorithm(name, folder):
    results = {}
    for way in algorithm.WAYS:
        restored = algorithm.restore(name, folder, way)
        results[way] = algorithm.carry_on(restored, folder)
        restored.stop()
    return results


def write_rllib(release):
    with local_cluster():
        for name in algorithm.CONFIGS:
            write_folder(
                release, name, partial(start_algorithm, name), partial(resume_algorithm, name)
            )
        write_folder(release, "rllib_run", runs.start_rllib, runs.resume_rllib)


def write_runs(release):
    for name in runs.PROCGEN:
        write_folder(
            release, name, partial(runs.start_procgen, name), partial(runs.resume_procgen, name)
        )
    write_folder(release, "mujoco_run", runs.start_mujoco, runs.use_mujoco)


PARTS = {"objects": write_objects, "rllib": write_rllib, "runs": write_runs}

if __name__ == "__main__":
    version, *parts = sys.argv[1:]
    if version == "0.2.0":
        PARTS["overriding"] = write_overriding
    for part in parts or PARTS:
        PARTS[part](Path(__file__).with_name(version))
