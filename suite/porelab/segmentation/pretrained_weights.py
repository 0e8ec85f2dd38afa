"""The store's cache of pretrained encoder weights, which is filled before a job is queued."""

import logging
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from porelab.core.checksums import matches_digest, read_cache_json, write_cache_json
from porelab.core.errors import InputError
from porelab.core.files import copy_atomically, hash_file
from porelab.core.runs import Run
from porelab.core.specs.segmentation import NetworkSpec
from porelab.core.storage.store import Store

WEIGHTS_DIRECTORY_VARIABLE = "PORELAB_WEIGHTS"


def get_pretrained_encoder(run: Run) -> str | None:
    """Return the name of the encoder whose pretrained weights `run` needs, or None."""
    return run.spec.model_entry.encoder if isinstance(run.spec, NetworkSpec) and run.spec.pretrained else None


def get_cached_weights_path(store: Store, encoder: str) -> Path:
    """Return the path at which `store` caches the weights of `encoder`. The file may not exist."""
    return store.cache_directory / "weights" / f"{encoder}.safetensors"


def cache_weights(store: Store, encoder: str) -> Path:
    """Return the path of the weights of `encoder` in `store`, fetching them if they are missing or corrupt.

    The source is the directory in PORELAB_WEIGHTS if that is set, and timm's repositories on Hugging Face otherwise.
    Raise `InputError` if they cannot be fetched.
    """
    target = get_cached_weights_path(store, encoder)
    digest_path = target.with_suffix(".json")
    if target.exists():
        if _verify_cached_weights(target, digest_path):
            return target
        logging.getLogger(__name__).warning("%s does not match its checksum, and is fetched again.", target)
    from safetensors import safe_open

    weights_directory = os.environ.get(WEIGHTS_DIRECTORY_VARIABLE)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as download_directory:
        try:
            source = (
                Path(weights_directory, target.name)
                if weights_directory
                else _download_weights(encoder, download_directory)
            )
            safe_open(source, "numpy")
        except Exception as error:  # The hub's client and safetensors have no common base class.
            raise InputError(
                f"The pretrained weights of {encoder} cannot be fetched from {weights_directory or 'huggingface.co'} "
                f"({str(error).strip().splitlines()[0]}). Save model.safetensors of huggingface.co/timm/{encoder} as "
                f"{target.name} in a directory and set {WEIGHTS_DIRECTORY_VARIABLE} to that directory, "
                "or set pretrained = false."
            ) from None
        write_cache_json(digest_path, hash_file(source))
        copy_atomically(source, target)
    return target


def _verify_cached_weights(path: Path, digest_path: Path) -> bool:
    """Return whether `path` matches the checksum in `digest_path`.

    A readable file without a checksum is accepted and gets one, because a compute node may be offline.
    """
    if digest_path.exists():
        return matches_digest(path, read_cache_json(digest_path))
    from safetensors import SafetensorError, safe_open

    try:
        safe_open(path, "numpy")
    except SafetensorError:
        return False
    with suppress(OSError):  # The store may be read-only.
        write_cache_json(digest_path, hash_file(path))
    return True


def _download_weights(encoder: str, download_directory: str) -> Path:
    from huggingface_hub import hf_hub_download

    if "." not in encoder:
        import timm

        encoder = timm.models.resolve_pretrained_cfg(encoder).hf_hub_id.removeprefix("timm/")  # type: ignore[union-attr]
    return Path(hf_hub_download(f"timm/{encoder}", "model.safetensors", local_dir=download_directory))
