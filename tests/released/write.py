"""Store what a release stores: `python -m tests.released.write 0.1.0`, run on that release.

Files that have been committed never change.
"""

import pickle
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.append("examples")

from tests.examples.procgen_runs import train
from tests.released import algorithm
from tests.released.pieces import PIECES, plain
from tests.rllib.cluster import local_cluster

RUN_FLAGS = "--normalize-observations --adaptive-discount --normalize-values popart"


def write_pickles(folder):
    results = {}
    for name, piece in PIECES.items():
        first = plain(piece.use(made := piece.make()))
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(made))
        results[name] = {"first": first, "second": plain(piece.use(made))}
    (folder.parent / "results.pickle").write_bytes(pickle.dumps(results))


def write_checkpoint(folder):
    with local_cluster():
        trained = algorithm.config().build_algo()
        for _ in range(algorithm.ITERATIONS):
            trained.train()
        trained.save_to_path(folder)
        trained.stop()


if __name__ == "__main__":
    release = Path(__file__).with_name(sys.argv[1])
    (release / "pickles").mkdir(parents=True)
    write_pickles(release / "pickles")
    for name, write in [
        ("rllib_checkpoint", write_checkpoint),
        ("ppo_run", lambda folder: train(folder, 2, RUN_FLAGS)),
    ]:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder))
            shutil.make_archive(release / name, "xztar", folder)
