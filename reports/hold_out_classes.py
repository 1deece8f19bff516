"""Split CIFAR-100 for the preset `cifar100-pairs`: 80 classes to train on, and pairs of images from the other 20."""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

FOLDS, PAIRS = 10, 300
HELD_OUT = np.arange(0, 100, 5)


def pair_lines(images_per_class: int) -> list[str]:
    """As in LFW, each fold has `PAIRS` matching pairs and then as many that differ."""
    generator, lines = np.random.default_rng(0), [f"{FOLDS} {PAIRS}"]
    for same in np.tile(np.repeat([True, False], PAIRS), FOLDS):
        first, second = generator.choice(HELD_OUT, 2, replace=False)
        i, j = 1 + generator.choice(images_per_class, 2, replace=False)
        lines.append(f"{first} {i} {j}" if same else f"{first} {i} {second} {j}")
    return lines


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("npz", type=Path, help="x_train, y_train, x_test and y_test, with channels last")
    data, folder = dict(np.load(parser.parse_args().npz)), Path("cifar100-held-out")
    for label in HELD_OUT:
        (place := folder / "images" / str(label)).mkdir(parents=True, exist_ok=True)
        for number, pixels in enumerate(data["x_test"][data["y_test"] == label], 1):
            Image.fromarray(pixels).save(place / f"{label}_{number:04d}.png")
    (folder / "pairs.txt").write_text("\n".join(pair_lines(np.bincount(data["y_test"]).min())) + "\n")
    seen, kept = np.setdiff1d(np.arange(100), HELD_OUT), {}
    for part in ("train", "test"):
        rows = np.isin(data[f"y_{part}"], seen)
        kept |= {
            f"x_{part}": data[f"x_{part}"][rows],
            f"y_{part}": np.searchsorted(seen, data[f"y_{part}"][rows]),
        }
    np.savez(folder / "seen.npz", **kept)


if __name__ == "__main__":
    main()
