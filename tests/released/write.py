"""Store what a release stores: `python -m tests.released.write 0.2.0`, run on that release.

Names of parts may follow, to write only those. Files that have been committed never change.
"""

import pickle
import sys
from functools import partial
from pathlib import Path

import torch

sys.path.append("examples")

import vecprep
from tests.released.pieces import IMAGES, PIECES, begin, holder, plain, use_after
from tests.released.results import write_results


def write_pieces(release):
    for folder in ("pickles", "modules", "states"):
        (release / folder).mkdir(parents=True)
    results, state_dicts, own_state_dicts = {}, {}, {}
    for name, piece in PIECES.items():
        made, first = begin(name)
        (release / f"pickles/{name}.pickle").write_bytes(pickle.dumps(made))
        if isinstance(made, torch.nn.Module):
            torch.save(made, release / f"modules/{name}.pt")
        results[name] = {"first": first, "second": plain(piece.use(made))}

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


PARTS = {"pieces": write_pieces}

if __name__ == "__main__":
    version, *parts = sys.argv[1:]
    if version == "0.2.0":
        PARTS["overriding"] = write_overriding
    for part in parts or PARTS:
        PARTS[part](Path(__file__).with_name(version))
