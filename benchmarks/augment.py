"""Image transforms on 64 x 64 RGB frames, each sample with its own draw.

vecprep takes uint8 and gives uint8. kornia needs floats with channels first, and is handed them
ready-made, so its conversions are not counted. albumentations takes one frame a call.
"""

import itertools
import os
from functools import partial

import numpy as np
import torch

import vecprep
from testing.free_env import FreeEnv
from testing.timing import Call, Contest, Row, peak_bytes
from testing.transforms import CANVAS, PAD, SIDE, TRANSFORMS, kornia_peers
from vecprep.augment import Compose, ToFloat
from vecprep.wrappers import AugmentObservation


def _frames(count: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 256, (count, SIDE, SIDE, 3), np.uint8)


def _floor(name: str, frames) -> Call:
    """Return a copy of as many bytes as one read of the input and one write of the output."""
    if name == "Translate":
        frames = np.ones((len(frames), (SIDE**2 + CANVAS**2) // 2, 3), np.uint8)
    return frames.copy


def _opencv():
    import cv2

    cv2.setNumThreads(1)
    return cv2


def _albumentations(name: str, frames: np.ndarray) -> dict[str, Call]:
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")  # it would look for a release online
    import albumentations as al

    cv2 = _opencv()

    def crop(border=cv2.BORDER_CONSTANT):
        return al.Sequential([al.Pad(PAD, border_mode=border), al.RandomCrop(SIDE, SIDE)], p=1)

    cutout = partial(al.CoarseDropout, (1, 1), (10, 30), (10, 30), fill="random_uniform", p=1)
    makers = {
        "Crop": crop,
        "Crop, edge": partial(crop, cv2.BORDER_REPLICATE),
        "Cutout": cutout,
        "Translate": partial(al.PadIfNeeded, CANVAS, CANVAS, position="random"),
        "Flip": al.HorizontalFlip,
        "Rotate90": partial(al.RandomRotate90, p=1),
        "Grayscale": partial(al.ToGray, p=0.5),
        "ColorJitter": partial(al.ColorJitter, 0.4, 0.4, 0.4, 0.5, p=1),
        "Intensity": partial(al.MultiplicativeNoise, (0.9, 1.1), p=1),
        "Compose": lambda: al.Sequential([crop(), cutout()], p=1),
        "OneOf": lambda: al.OneOf([crop(), cutout(), al.NoOp(p=1)], p=1),
    }
    if name not in makers:
        return {}
    transform = makers[name]()  # called bare, without the checks that al.Compose adds
    return {"albumentations": lambda: np.stack([transform(image=x)["image"] for x in frames])}


def _pad_and_window(frames: np.ndarray, random: np.random.Generator) -> np.ndarray:
    from skimage.util import view_as_windows

    padded = np.pad(frames, ((0, 0), (PAD, PAD), (PAD, PAD), (0, 0)))
    tops, lefts = random.integers(0, 2 * PAD + 1, (2, len(frames)))
    windows = view_as_windows(padded, (1, SIDE, SIDE, 3))[:, :, :, 0, 0]
    return windows[np.arange(len(frames)), tops, lefts]


def _crop_loop(frames: np.ndarray, random: np.random.Generator) -> np.ndarray:
    out = np.zeros_like(frames)
    shifts = random.integers(-PAD, PAD + 1, (len(frames), 2)).tolist()
    for frame, target, (y, x) in zip(frames, out, shifts, strict=True):
        inside = frame[max(y, 0) : SIDE + y, max(x, 0) : SIDE + x]
        target[max(-y, 0) : SIDE - y, max(-x, 0) : SIDE - x] = inside
    return out


def _cutout_loop(frames: np.ndarray, random: np.random.Generator) -> np.ndarray:
    out = frames.copy()
    sizes = random.integers(10, 31, (len(frames), 2))
    boxes = np.hstack([sizes, random.integers(0, SIDE - sizes + 1)]).tolist()
    colors = random.integers(0, 256, (len(frames), 3), np.uint8)
    for target, (height, width, top, left), color in zip(out, boxes, colors, strict=True):
        target[top : top + height, left : left + width] = color
    return out


def _opencv_loop(name: str, frames: np.ndarray) -> Call:
    """Return the fastest code that one would write by hand: bare calls into one output."""
    cv2, random = _opencv(), np.random.default_rng(0)
    turns = (cv2.ROTATE_90_CLOCKWISE, cv2.ROTATE_180, cv2.ROTATE_90_COUNTERCLOCKWISE)
    changes = {
        "Flip": [lambda out, x: cv2.flip(x, 1, out)],
        "Rotate90": [lambda out, x, turn=turn: cv2.rotate(x, turn, out) for turn in turns],
        "Grayscale": [
            lambda out, x: cv2.cvtColor(
                cv2.cvtColor(x, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB, out
            )
        ],
    }
    choices = [np.copyto, *changes[name]]

    def call() -> np.ndarray:
        out = np.empty_like(frames)
        drawn = random.integers(len(choices), size=len(frames)).tolist()
        for choice, target, frame in zip(drawn, out, frames, strict=True):
            choices[choice](target, frame)
        return out

    return call


def _wrapper_step(name: str, count: int, **options) -> Contest:
    frames, random = _frames(count), np.random.default_rng(0)
    envs = AugmentObservation(FreeEnv(frames), TRANSFORMS[name](), **options)
    envs.reset()
    peers = {"NumPy loop": partial(_crop_loop if name == "Crop" else _cutout_loop, frames, random)}
    if name == "Crop":
        peers["np.pad + view_as_windows"] = partial(_pad_and_window, frames, random)
    return Contest(partial(envs.step, np.zeros(count, np.int64)), peers, frames.copy)


def _against_libraries(name: str, count: int, channels_first: bool = False) -> Contest:
    frames = _frames(count)
    peers = kornia_peers(name, frames, "cpu") | _albumentations(
        name, frames
    )  # each in its own layout
    if channels_first:
        frames = frames.transpose(0, 3, 1, 2).copy()
    return Contest(partial(TRANSFORMS[name](), frames), peers, _floor(name, frames))


def _against_opencv(name: str, count: int) -> Contest:
    frames = _frames(count)
    peers = {"OpenCV loop": _opencv_loop(name, frames)}
    return Contest(partial(TRANSFORMS[name](), frames), peers, frames.copy)


def _to_floats(name: str, count: int, **options) -> Contest:
    """The floor is a bare conversion to float32, with no scaling."""
    frames, plain = _frames(count), TRANSFORMS[name]()
    fused = Compose(TRANSFORMS[name](), ToFloat(**options))

    def in_torch() -> torch.Tensor:
        images = torch.from_numpy(plain(frames))
        images = images.movedim(-1, 1).contiguous() if options else images
        return images.float().mul_(1 / 255)

    peers = {f"vecprep's {name}, then torch": in_torch}
    return Contest(partial(fused, frames), peers, partial(frames.astype, np.float32))


def _on_device(name: str, count: int, device: str) -> Contest:
    frames, transform = _frames(count), TRANSFORMS[name]()
    images = torch.from_numpy(frames).to(device).permute(0, 3, 1, 2).contiguous()

    def ours() -> torch.Tensor:
        with vecprep.use_device_path():
            return transform(images)

    return Contest(ours, kornia_peers(name, frames, device), images.clone)


def _two_threads(name: str, count: int) -> Contest:
    frames, transform = _frames(count), TRANSFORMS[name]()

    def on(threads: int) -> np.ndarray:
        before = vecprep.get_num_threads()
        vecprep.set_num_threads(threads)
        try:
            return transform(frames)
        finally:
            vecprep.set_num_threads(before)

    return Contest(partial(on, 2), {"vecprep, one thread": partial(on, 1)})


def rows(device: str) -> list[Row]:
    if device != "cpu":
        return [
            Row(f"{name}, {count} frames, {device}", partial(_on_device, name, count, device))
            for name, count in itertools.product(TRANSFORMS, (64, 2048))
        ]
    table = []

    def add(name: str, count: int, note: str, build, threads: int = 1) -> None:
        label = ", ".join(filter(None, (name, f"{count} frames", note)))
        table.append(Row(label, partial(build, name, count), threads=threads))

    for name in ("Crop", "Cutout"):
        add(name, 64, "wrapper step", _wrapper_step)
        add(name, 2048, "wrapper step", _wrapper_step)
    add("Crop", 64, "wrapper step, a draw an episode", partial(_wrapper_step, redraw="episode"))
    channels_first = partial(_against_libraries, channels_first=True)
    for name, count in itertools.product(TRANSFORMS, (64, 640, 2048)):
        add(name, count, "", _against_libraries)
        if count != 640:
            add(name, count, "channels first", channels_first)
    for count in (64, 2048):
        add("Crop", count, "then ToFloat", _to_floats)
        add("Crop", count, "then ToFloat, channels moved", partial(_to_floats, channels_first=True))
    for name in ("Flip", "Rotate90", "Grayscale"):
        add(name, 64, "against bare OpenCV", _against_opencv)
    for name, count in itertools.product(("Crop", "Cutout"), (64, 2048)):
        add(name, count, "device path on CPU", partial(_on_device, device="cpu"))
    for name in ("ColorJitter", "RandomConv"):
        add(name, 2048, "two threads", _two_threads, threads=2)
    return table


def memory() -> dict[str, float]:
    """Return the largest peak allocation among all transforms, over the size of the output."""
    ratios = {}
    for count in (64, 640):
        calls = [partial(make(), _frames(count)) for make in TRANSFORMS.values()]
        worst = max(peak_bytes(call) / call().nbytes for call in calls)
        ratios[f"the hungriest transform on {count} frames, over its output"] = worst
    return ratios
