"""Writers that export one planted class map in each supported format, and readers for the result."""

import json

import cv2
import numpy as np
from PIL import Image
from pycocotools import mask as coco_mask

from porelab.core.specs.base import DataSelection
from porelab.imaging.datasets.layouts import find_pairs
from porelab.imaging.io.decoding import read_gray_image
from tests.helpers import save_image

SHAPE = (48, 72)
CLASS_NAMES = {0: "background", 1: "crack", 2: "pore"}
COLORS = np.array([(0, 0, 0), (250, 50, 83), (0, 0, 40)], np.uint8)


def generate_class_map(seed):
    """Return separate discs of both classes, some cut by the border. Every fourth map is clean."""
    rng = np.random.default_rng(seed)
    class_map = np.zeros(SHAPE, np.uint8)
    for index in range(0 if seed % 4 == 3 else 3):
        center = (12 + 24 * index + int(rng.integers(-2, 3)), int(rng.integers(SHAPE[0])))
        cv2.circle(class_map, center, int(rng.integers(3, 9)), 1 + (seed + index) % 2, -1)
    return class_map


def write_image(path, class_map):
    rng = np.random.default_rng(list(path.name.encode()))
    return save_image(path, (rng.normal(170, 15, class_map.shape) - 100 * (class_map > 0)).clip(0, 255).astype("u1"))


def write_text(path, content):
    """Write `content`, as JSON unless it is a string."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def find_contours(class_map):
    """Return the class value and the (n, 2) vertices of each region."""
    return [
        (value, contour[:, 0])
        for value in (1, 2)
        for contour in cv2.findContours(np.uint8(class_map == value), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    ]


def build_labelme_document(shapes, image_path="a.png", shape=SHAPE):
    return {"shapes": shapes, "imagePath": image_path, "imageHeight": shape[0], "imageWidth": shape[1]}


def write_labelme(root, class_maps, image_directory="", annotation_directory=""):
    for name, class_map in class_maps.items():
        write_image(root / image_directory / f"{name}.png", class_map)
        shapes = [
            {"label": CLASS_NAMES[value], "shape_type": "polygon", "points": points.tolist()}
            for value, points in find_contours(class_map)
        ]
        document = build_labelme_document(shapes, f"..\\old\\{name}.png")
        write_text(root / annotation_directory / f"{name}.json", document)


def encode_segmentations(class_map, encoding):
    if encoding == "polygon":
        return [(value, [points.ravel().tolist()]) for value, points in find_contours(class_map)]
    segmentations = []
    for value in np.unique(class_map[class_map > 0]).tolist():
        mask = np.asfortranarray(class_map == value, np.uint8)
        if encoding == "compressed":
            counts = coco_mask.encode(mask)["counts"].decode()
        else:
            changes = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
            counts = np.diff([0, *changes, mask.size]).tolist()
        segmentations.append((value, {"size": list(class_map.shape), "counts": counts}))
    return segmentations


def build_coco_document(class_maps, encoding="compressed", category_ids=(1, 2), prefix=""):
    images, annotations = [], []
    for image_id, (name, class_map) in enumerate(class_maps.items()):
        height, width = class_map.shape
        images.append({"id": image_id, "file_name": f"{prefix}{name}.png", "height": height, "width": width})
        annotations += [
            {
                "image_id": image_id,
                "category_id": category_ids[value - 1],
                "segmentation": segmentation,
                "iscrowd": int(encoding == "uncompressed"),
            }
            for value, segmentation in encode_segmentations(class_map, encoding)
        ]
    categories = [
        {"id": category_id, "name": CLASS_NAMES[value], "supercategory": "defects"}
        for value, category_id in enumerate(category_ids, start=1)
    ]
    return {"images": images, "annotations": annotations, "categories": categories}


def write_coco(root, class_maps, image_directory="images", file_name="result.json", **options):
    for name, class_map in class_maps.items():
        write_image(root / image_directory / f"{name}.png", class_map)
    return write_text(root / file_name, build_coco_document(class_maps, **options))


def write_yolo(root, class_maps, image_directory="images", label_directory="labels", config_name="data.yaml"):
    for name, class_map in class_maps.items():
        write_image(root / image_directory / f"{name}.png", class_map)
        rows = [
            " ".join([str(value - 1), *(f"{coordinate:.6f}" for coordinate in (points / SHAPE[::-1]).ravel())])
            for value, points in find_contours(class_map)
        ]
        if rows:
            write_text(root / label_directory / f"{name}.txt", "\n".join(rows))
    write_text(root / config_name, "names: [crack, pore]\n" if config_name.endswith("yaml") else "crack\npore\n")


def write_nnunet(root, class_maps, suffix="Tr"):
    for name, class_map in class_maps.items():
        write_image(root / f"images{suffix}" / f"{name}_0000.png", class_map)
        save_image(root / f"labels{suffix}" / f"{name}.png", class_map)
    write_text(root / "dataset.json", {"labels": {name: value for value, name in CLASS_NAMES.items()}})


def write_voc(root, class_maps, has_palette=False):
    for name, class_map in class_maps.items():
        write_image(root / "JPEGImages" / f"{name}.jpg", class_map)
        mask_path = save_image(root / "SegmentationClass" / f"{name}.png", COLORS[class_map])
        if has_palette:
            mask = Image.fromarray(2 - class_map)
            mask.putpalette(COLORS[::-1].ravel().tolist())
            mask.save(mask_path)
    rows = [f"{name}:{','.join(map(str, COLORS[value]))}::" for value, name in CLASS_NAMES.items()]
    write_text(root / "labelmap.txt", "\n".join(["# label:color_rgb:parts:actions", *rows]))


def write_roboflow_masks(root, class_maps, split="train"):
    for name, class_map in class_maps.items():
        write_image(root / split / f"{name}_png.rf.0a1b.jpg", class_map)
        save_image(root / split / f"{name}_png.rf.0a1b_mask.png", class_map)
    write_text(root / split / "_classes.csv", "Pixel Value, Class\n0, background\n1, crack\n2, pore")


def generate_class_maps(count=4, first_seed=0):
    return {f"s{seed:03}": generate_class_map(seed) for seed in range(first_seed, first_seed + count)}


def list_pairs(root):
    return find_pairs(root, DataSelection())[1]


def read_labels(pair):
    image, orientation = read_gray_image(pair.image_path)
    return pair.read_labels(image.shape, orientation).array
