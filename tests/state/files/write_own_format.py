"""Write a small file of every kind of piece, in the current format version.

    python -m tests.state.files.write_own_format

Run it once for each new format version. Files that a release has shipped with never change.
"""

from pathlib import Path

import vecprep
from testing.subjects import PIECES
from vecprep._persistence.saved import FORMAT_VERSION

if __name__ == "__main__":
    folder = Path(__file__).with_name(f"version_{FORMAT_VERSION}")
    for name, piece in PIECES.items():
        if not (file := folder / f"{name}.safetensors").exists():
            vecprep.save(piece.used(), file)
