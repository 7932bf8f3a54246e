"""Write a small file of every kind of object, in the current format version.

    python -m tests.state.files.write_own_format

Run it once for each new format version. Files that a release has shipped with never change.
"""

from pathlib import Path

import vecprep
from testing.subjects import RECIPES
from vecprep._persistence.saved import FORMAT_VERSION

if __name__ == "__main__":
    folder = Path(__file__).with_name(f"version_{FORMAT_VERSION}")
    for name, recipe in RECIPES.items():
        if not (file := folder / f"{name}.safetensors").exists():
            vecprep.save(recipe.used(), file)
