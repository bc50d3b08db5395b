"""Tiny data sets in the layouts of the published ones."""

import io
import pickle

import numpy as np
from PIL import Image

PARTS = ("train", "val", "test")


def pixels(label, size=32):
    """Noise whose red channel tells the class, so that a test can check images against labels."""
    image = np.random.randint(0, 256, (size, size, 3), dtype=np.uint8)
    image[..., 0] = label
    return image


def save(path, label=0, size=32):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels(label, size)).save(path, "PNG")


def dump(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(pickle.dumps(content))


def write_layout(name, root, monkeypatch, classes=2, samples=2):
    """Write data set `name` under `root`, with `classes` in each part and `samples` in each class.

    Tiny-ImageNet and CUB always get 200 classes, and CIFAR-10 gets 10.
    """
    classes = 10 if name == "cifar10" else classes
    labels = np.repeat(np.arange(classes), samples)
    if name in ("cifar10", "cifar100"):
        # torchvision compares checksums with those of the full files.
        monkeypatch.setattr(
            "torchvision.datasets.cifar.check_integrity", lambda path, md5: (root / path).exists()
        )
        _cifar(name, root, labels)
    elif name == "tiny-imagenet":
        _tiny_imagenet(root / "tiny-imagenet-200", samples)
    elif name == "cub":
        _cub(root / "cubirds200" / "CUB_200_2011", samples)
    elif name == "omniglot":
        for index, alphabet in enumerate(("background/A", "background/B", "evaluation/C")):
            for row, label in enumerate(labels):
                path = f"omniglot-py/images_{alphabet}/character{label:02d}/{row}.png"
                save(root / path, index * classes + label, 105)
    else:
        for index, part in enumerate(PARTS):
            _few_shot_part(name, root, part, labels, index * classes)


def _cifar(name, root, labels):
    names = [f"class{label:02d}" for label in np.unique(labels)]
    data = np.stack([pixels(label).transpose(2, 0, 1).ravel() for label in labels])
    if name == "cifar10":
        folder = root / "cifar-10-batches-py"
        for file in [*(f"data_batch_{i}" for i in range(1, 6)), "test_batch"]:
            dump(folder / file, {"data": data, "labels": labels.tolist()})
        dump(folder / "batches.meta", {"label_names": names})
    else:
        folder = root / "cifar-100-python"
        for file in ("train", "test"):
            dump(folder / file, {"data": data, "fine_labels": labels.tolist()})
        dump(folder / "meta", {"fine_label_names": names})


def _tiny_imagenet(folder, samples):
    names = [f"n{label:08d}" for label in range(200)]
    for label, name in enumerate(names):
        for row in range(samples):
            save(folder / "train" / name / "images" / f"{name}_{row}.JPEG", label, 64)
        save(folder / "val" / "images" / f"val_{label}.JPEG", label, 64)
    (folder / "wnids.txt").write_text("\n".join(reversed(names)))
    lines = (f"val_{label}.JPEG\t{name}\t0\t0\t63\t63\n" for label, name in enumerate(names))
    (folder / "val" / "val_annotations.txt").write_text("".join(lines))


def _cub(folder, samples):
    from learn2learn.vision.datasets.cu_birds200 import SPLITS

    names = sorted(name for part in SPLITS.values() for name in part)
    files = [f"{name}/{row}.jpg" for name in names for row in range(samples)]
    for index, file in enumerate(files):
        save(folder / "images" / file, index // samples)
    (folder / "images.txt").write_text("".join(f"{i} {f}\n" for i, f in enumerate(files, 1)))
    boxes = (f"{i} 2.0 3.0 20.0 24.0\n" for i in range(1, len(files) + 1))
    (folder / "bounding_boxes.txt").write_text("".join(boxes))


def _few_shot_part(name, root, part, labels, first):
    images = np.stack([pixels(first + y, 84 if "imagenet" in name else 32) for y in labels])
    if name == "cifar-fs":
        for row, label in enumerate(first + labels):
            save(root / "cifarfs" / "processed" / part / f"class{label:02d}" / f"{row}.png", label)
    elif name == "fc100":
        dump(root / f"FC100_{part}.pickle", {"data": images, "labels": (first + labels).tolist()})
    elif name == "mini-imagenet":
        rows = {f"n{first + y:08d}": np.flatnonzero(labels == y).tolist() for y in set(labels)}
        file = f"mini-imagenet-cache-{'validation' if part == 'val' else part}.pkl"
        dump(root / file, {"image_data": images, "class_dict": rows})
    else:
        encoded = []
        for image in images:
            Image.fromarray(image).save(buffer := io.BytesIO(), "PNG")
            encoded.append(np.frombuffer(buffer.getvalue(), np.uint8)[:, None])
        dump(root / name / f"{part}_images_png.pkl", encoded)
        dump(root / name / f"{part}_labels.pkl", {"label_specific": labels})
