"""The code version, library versions and hardware that are recorded with each result."""

from functools import cache
from importlib import metadata
from pathlib import Path

from porelab.core.files import hash_file, hash_value
from porelab.core.settings import Record

PACKAGE_DIRECTORY = Path(__file__).parents[1]
RECORDED_LIBRARIES = (
    "torch",
    "ray",
    "numpy",
    "opencv-python-headless",
    "pillow",
    "segmentation-models-pytorch",
    "timm",
    "scipy",
    "gymnasium",
    "scikit-learn",
    "optuna",
    "torchvision",
    "triton",
    "pandas",
    "pyarrow",
    "openpyxl",
    "safetensors",
    "threadpoolctl",
    "tifffile",
    "imagecodecs",
    "pycocotools",
    "pyyaml",
)


class RunOrigin(Record):
    """The hardware and the SLURM job, if any, that execute a run."""

    hardware: str = "local"
    """Runs with the same `hardware` label have comparable wall times."""
    job_id: str | None = None


@cache
def compute_code_version(package_directory: Path = PACKAGE_DIRECTORY) -> str:
    """Return `RELEASE+DIGEST`. The digest of the source in `package_directory` distinguishes edited checkouts."""
    source_digests = {
        path.relative_to(package_directory).as_posix(): hash_file(path) for path in package_directory.rglob("*.py")
    }
    return f"{metadata.version('porelab')}+{hash_value(source_digests)[:10]}"


@cache
def read_library_versions() -> dict[str, str]:
    """Return the version of each of the `RECORDED_LIBRARIES` that is installed."""
    distributions = {name: next(iter(metadata.distributions(name=name)), None) for name in RECORDED_LIBRARIES}
    return {name: distribution.version for name, distribution in distributions.items() if distribution}
