"""Recognition of image files in formats that porelab cannot decode, so that none is skipped silently."""

from collections.abc import Sequence
from pathlib import Path

from porelab.core.errors import join_truncated

UNSUPPORTED_IMAGE_SUFFIXES = (
    *(".czi", ".zvi", ".lsm", ".nd2", ".lif", ".oib", ".oir", ".vsi", ".svs", ".ndpi", ".ims", ".vk4", ".vk6"),
    *(".dm3", ".dm4", ".emd", ".ser", ".mrc", ".dcm", ".dicom", ".diconde", ".ima", ".mha", ".mhd", ".am", ".img"),
    *(".raw", ".vol", ".rek", ".txm", ".txrm", ".isq", ".h5", ".hdf5", ".nxs", ".npy", ".npz", ".mat", ".fits"),
    *(".heic", ".heif", ".avif", ".jp2", ".j2k", ".jxl", ".jfif", ".ppm", ".pbm", ".pnm", ".tga", ".exr"),
    *(".psd", ".xcf", ".dng", ".cr2", ".cr3", ".nef", ".arw", ".tif.gz", ".tiff.gz"),
)


def describe_unread_files(paths: Sequence[Path]) -> list[str]:
    """Return a warning that names those of `paths` that are image data in an unsupported format, if there are any."""
    # The data file of a detached NRRD header is read through that header.
    nrrd_data_paths = {path.with_suffix(".raw") for path in paths if path.suffix.lower() == ".nhdr"}
    unread_paths = [
        str(path)
        for path in paths
        if path.name.lower().endswith(UNSUPPORTED_IMAGE_SUFFIXES) and path not in nrrd_data_paths
    ]
    if not unread_paths:
        return []
    return [f"Not read, because the format is unsupported: {join_truncated(unread_paths)}. Export as TIFF."]
