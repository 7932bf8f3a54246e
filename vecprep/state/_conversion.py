"""Rewriting one normaliser as a vecprep file, for the `vecprep` command."""

from pathlib import Path
from typing import Any

from vecprep.state._file import is_safetensors, is_state_file
from vecprep.state._save import load_normalizer, save
from vecprep.state.foreign import Library, import_normalizer


def convert(
    source: Path, out: Path, name: str | None, library: Library | None, options: Any
) -> None:
    """Write the normaliser in `source` to `out`, which is new or one of vecprep's files."""
    is_ours = is_safetensors(source)
    if out.exists() and (out.samefile(source) or not is_state_file(out)):
        raise ValueError(f"{out} is the source, or not vecprep's, so it is not replaced")
    if not is_ours:
        save(import_normalizer(source, library=library, name=name, **options), out)
    elif options or library:
        raise ValueError("--library, --clip and --epsilon are for the files of other libraries")
    else:
        save(load_normalizer(source, name), out)
