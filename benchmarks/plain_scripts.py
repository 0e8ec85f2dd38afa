"""Baseline scripts that do not use porelab. Each performs the core computation of one command, without validation."""

import hashlib
import itertools
import json
import tomllib
from pathlib import Path


def plan_job(job: str, store: str) -> None:
    """Print how many grid points of `job` have no results in `store`."""
    table = tomllib.loads(Path(job).read_text())
    grid = itertools.product(table["seeds"], *table["runs"][0]["grid"].values())
    names = [hashlib.sha256(json.dumps(point).encode()).hexdigest()[:16] for point in grid]
    print(sum(not Path(store, "runs", name, "runs.parquet").exists() for name in names))


def _read_table(store: str, table: str) -> "object":
    import pandas as pd

    return pd.concat(map(pd.read_parquet, Path(store).glob(f"runs/*/{table}.parquet")))


def print_status(store: str) -> None:
    """Print the id, method and seed of each run in `store`."""
    print(_read_table(store, "runs")[["run_id", "method", "seed"]])


def collect_tables(store: str, output_directory: str) -> None:
    """Concatenate each table of `store` into one Parquet file in `output_directory`."""
    Path(output_directory).mkdir(exist_ok=True)
    for table in ("runs", "history", "images", "calibration", "previews"):
        _read_table(store, table).to_parquet(Path(output_directory, f"{table}.parquet"))


def print_pivot(store: str) -> None:
    """Print the mean and standard deviation of the test F1 for each configuration in `store`."""
    counts = _read_table(store, "images").query("split == 'test'").groupby("run_id")[["tp", "fp", "fn"]].sum()
    runs = _read_table(store, "runs").set_index("run_id").assign(f1=counts.eval("2 * tp / (2 * tp + fp + fn)"))
    print(runs.groupby(["method", "config_id"])["f1"].agg(["mean", "std"]))


def write_report(store: str, output_directory: str) -> None:
    """Write a table of bootstrap intervals, a calibration table and a figure of curves to `output_directory`."""
    import numpy as np
    import pandas as pd
    from matplotlib.figure import Figure
    from scipy.stats import bootstrap

    runs, rows = _read_table(store, "runs")[["run_id", "config_id"]], {}
    for config, image_rows in _read_table(store, "images").query("split == 'test'").merge(runs).groupby("config_id"):
        tp, fp, fn = image_rows.groupby("image")[["tp", "fp", "fn"]].sum().to_numpy().T
        for name, errors in (("precision", fp), ("recall", fn), ("f1", (fp + fn) / 2), ("iou", fp + fn)):

            def compute_ratio(hits: np.ndarray, others: np.ndarray, axis: int) -> np.ndarray:
                return hits.sum(axis) / (hits + others).sum(axis)

            rows[config, name] = bootstrap(
                (tp, errors), compute_ratio, paired=True, n_resamples=1000
            ).confidence_interval
    Path(output_directory).mkdir(exist_ok=True)
    pd.DataFrame(rows).T.to_latex(Path(output_directory, "scores.tex"))
    _read_table(store, "calibration").merge(runs).groupby("config_id")["events"].sum().to_csv(
        Path(output_directory, "bins.csv")
    )
    curves = _read_table(store, "history").query("split == 'val' and metric == 'f1'").merge(runs)
    figure = Figure()
    figure.subplots().plot(curves.pivot_table("value", "step", "config_id"))
    figure.savefig(Path(output_directory, "curves.png"))


def check_dataset(directory: str) -> None:
    """Print the hash, shape agreement and defect fraction of each image-mask pair in `directory`."""
    import numpy as np
    from PIL import Image

    for path in Path(directory, "images").glob("*.png"):
        image, mask = (np.asarray(Image.open(file)) for file in (path, Path(directory, "masks", path.name)))
        print(hashlib.sha256(image).hexdigest(), image.shape == mask.shape, (mask > 0).mean())


def annotate_images(directory: str, output_directory: str) -> None:
    """Write a thresholded mask and an overlay of each image in `directory` to `output_directory`."""
    import cv2
    import numpy as np

    Path(output_directory).mkdir(exist_ok=True)
    for path in Path(directory).glob("*.png"):
        image = cv2.imread(str(path), cv2.IMREAD_GRAYSCALE)
        sharpened = cv2.filter2D(
            cv2.GaussianBlur(image, (5, 5), 0), -1, np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]])
        )
        smoothed, coupon_mask = cv2.medianBlur(cv2.createCLAHE(2).apply(sharpened), 5), np.zeros_like(image)
        circles = cv2.HoughCircles(
            smoothed, cv2.HOUGH_GRADIENT, 1.2, 40, param1=60, param2=30, minRadius=25, maxRadius=55
        )
        for x, y, radius in [] if circles is None else circles[0].astype(int).tolist():
            cv2.circle(coupon_mask, (x, y), radius, 255, cv2.FILLED)
        dark_mask = (
            cv2.adaptiveThreshold(smoothed, 255, cv2.ADAPTIVE_THRESH_GAUSSIAN_C, cv2.THRESH_BINARY_INV, 25, 3)
            & coupon_mask
        )
        mask = cv2.dilate(cv2.erode(dark_mask, None), None, iterations=2)
        cv2.imwrite(f"{output_directory}/{path.name}", mask)
        cv2.imwrite(f"{output_directory}/overlay-{path.name}", np.dstack([image, image, image | mask]))


def _measure_regions(image: "object", mask: "object", output_directory: str, name: str) -> "object":
    import pandas as pd
    from skimage import io, measure, segmentation, util

    io.imsave(f"{output_directory}/overlay-{name}", util.img_as_ubyte(segmentation.mark_boundaries(image, mask)))
    property_names = [
        "area",
        "centroid",
        "axis_major_length",
        "axis_minor_length",
        "perimeter",
        "solidity",
        "feret_diameter_max",
    ]
    return pd.DataFrame(measure.regionprops_table(measure.label(mask), properties=property_names))


def _write_summary(tables: list, output_directory: str) -> None:
    import pandas as pd
    from matplotlib.figure import Figure

    pd.concat(tables).to_csv(f"{output_directory}/pores.csv")
    figure = Figure()
    figure.subplots().hist(pd.concat(tables)["area"])
    figure.savefig(f"{output_directory}/sizes.png")


def measure_pores(directory: str, output_directory: str) -> None:
    """Threshold each image in `directory`, and write overlays and pore measurements to `output_directory`."""
    from skimage import filters, io

    Path(output_directory).mkdir(exist_ok=True)
    tables = []
    for path in Path(directory).glob("*.png"):
        image = io.imread(path)
        flattened = image / filters.gaussian(image, 25, preserve_range=True)
        tables.append(
            _measure_regions(
                image, (flattened < 0.5) | (image < filters.threshold_otsu(image) / 2), output_directory, path.name
            )
        )
    _write_summary(tables, output_directory)


def _load_network(run_directory: str) -> "object":
    import safetensors.torch
    from plain_usamnet import PlainUSAMNet

    weights = safetensors.torch.load_file(f"{run_directory}/weights.safetensors")
    network = PlainUSAMNet(len(weights["encoder.0.0.weight"])).eval()
    names = {"encoder.0": "e1", "encoder.1": "e2", "encoder.2": "e3", "decoder.0": "d3", "decoder.1": "d2"}
    names |= {"decoder.2": "d1", "segmentation": "segment", "uga.attention.mlp": "mlp", "uga.conv": "gate"}
    names |= {"classification": "classify", "denoising": "denoise"}
    network.load_state_dict(
        {
            new_prefix + key[len(old_prefix) :]: value
            for key, value in weights.items()
            for old_prefix, new_prefix in names.items()
            if key.startswith(old_prefix)
        }
    )
    return network


def predict_images(run_directory: str, directory: str, output_directory: str) -> None:
    """Predict the images in `directory` untiled and in eager fp32, with one trunk pass and ten head passes."""
    import numpy as np
    import torch
    from skimage import io

    Path(output_directory).mkdir(exist_ok=True)
    network, tables = _load_network(run_directory), []
    for path in Path(directory).glob("*.png"):
        image = io.imread(path)
        with torch.no_grad():
            maps = [
                part[0, 0].numpy()
                for part in network.predict_maps(torch.from_numpy(image / np.float32(255))[None, None])
            ]
        for name, levels in zip(
            ("mask", "uncertainty", "denoised"), (maps[0] >= 0.5, 2 * maps[1] ** 0.5, maps[2]), strict=True
        ):
            io.imsave(f"{output_directory}/{name}-{path.name}", (255 * levels).astype(np.uint8), check_contrast=False)
        tables.append(_measure_regions(image, maps[0] >= 0.5, output_directory, path.name))
    _write_summary(tables, output_directory)


def export_onnx(run_directory: str) -> None:
    """Export the network in `run_directory` to plain.onnx, and run it once with onnxruntime."""
    import onnxruntime
    import torch

    network, images = _load_network(run_directory), torch.rand(2, 1, 256, 256)
    network.forward = network.predict_maps
    torch.onnx.export(
        network, (images,), "plain.onnx", input_names=["image"], dynamic_shapes=({0: "batch"},), verbose=False
    )
    onnxruntime.InferenceSession("plain.onnx").run(None, {"image": images.numpy()})


def compute_melt_pools(table: str) -> None:
    """Print the Eagar-Tsai melt pool of 316L for each row of the CSV file `table`, by quadrature and root finding."""
    import csv
    import math

    from scipy import integrate, optimize

    def compute_excess_temperature(x: float, y: float, z: float, peclet_number: float, level: float) -> float:
        def compute_integrand(u: float) -> float:
            return math.exp(-((x + peclet_number * u * u) ** 2 + y * y) / (2 + 2 * u * u) - z * z / (2 * u * u)) / (
                1 + u * u
            )

        return integrate.quad(compute_integrand, 0, math.inf)[0] - level

    def compute_negative_extent(x: float, is_depth: bool, *beam: float) -> float:
        return -optimize.brentq(
            lambda r: compute_excess_temperature(x, r * (not is_depth), r * is_depth, *beam), 0, 100, xtol=1e-4
        )

    with Path(table).open() as file:
        for row in csv.DictReader(file):
            sigma = float(row["spot"]) * 1e-6 / 4
            beam = float(row["speed"]) * 1e-3 * sigma / 1.1e-5, 1400 * 7.875 * 30 * sigma / (0.35 * float(row["power"]))
            back, front = (
                optimize.brentq(compute_excess_temperature, -0.5, bracket_end, (0, 0, *beam), xtol=1e-4)
                for bracket_end in (-500, 20)
            )
            extents = [
                optimize.minimize_scalar(
                    compute_negative_extent, bounds=(back + 0.01, front - 0.01), args=(is_depth, *beam)
                ).fun
                for is_depth in (False, True)
            ]
            print(extents, front - back)
