"""What each release stored, in a folder of its name. All code here uses public names only."""

from pathlib import Path

FOLDERS = {folder.name: folder for folder in sorted(Path(__file__).parent.glob("[0-9]*"))}


def stored(pattern):
    """Return the files that match, of all releases, by the release and the file's bare name."""
    return {
        (release, file.name.partition(".")[0]): file
        for release, folder in FOLDERS.items()
        for file in sorted(folder.glob(pattern))
    }
