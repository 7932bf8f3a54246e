"""Draw the picture in augmentation.md: every transform on Procgen frames."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from vecprep import augment
from vecprep.envs import make_procgen

GAMES = ("starpilot", "coinrun", "bigfish", "fruitbot", "maze", "bossfight", "ninja", "miner")
TRANSFORMS = {
    "Crop(8)": augment.Crop(8, seed=0),
    'Crop(12, fill="edge")': augment.Crop(12, fill="edge", seed=1),
    "Translate(76)": augment.Translate(76, seed=2),
    "Cutout()": augment.Cutout(seed=3),
    "Flip()": augment.Flip(seed=4),
    "Rotate90()": augment.Rotate90(seed=5),
    "Grayscale()": augment.Grayscale(seed=6),
    "ColorJitter()": augment.ColorJitter(seed=7),
    "RandomConv()": augment.RandomConv(seed=8),
    "Intensity(0.25)": augment.Intensity(0.25, seed=9),
}
LABEL_WIDTH, DPI = 184, 100


def frame_of(game: str) -> np.ndarray:
    envs = make_procgen(game, 1, seed=0)
    envs.reset()
    for action in np.random.default_rng(0).integers(15, size=(20, 1)):
        frames = envs.step(action)[0]
    envs.close()
    return frames[0]


def main() -> None:
    frames = np.stack([frame_of(game) for game in GAMES])
    sheet = augment.contact_sheet(frames, TRANSFORMS.values())
    height, width = sheet.shape[0], sheet.shape[1] + LABEL_WIDTH
    figure = Figure((width / DPI, height / DPI), DPI)
    figure.figimage(sheet, LABEL_WIDTH, 0)
    labels = ["original", *TRANSFORMS]
    for row, label in enumerate(labels):
        place = ((LABEL_WIDTH - 4) / width, 1 - (row + 0.5) / len(labels))
        figure.text(*place, label, ha="right", va="center", family="monospace", size=9)
    target = Path(__file__).parent / "images" / "augmentation.jpg"
    figure.savefig(target, pil_kwargs={"quality": 80, "subsampling": 0})
    print(f"wrote {target}")


if __name__ == "__main__":
    main()
