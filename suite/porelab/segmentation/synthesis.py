"""Generation of synthetic image-mask pairs with a trained pix2pix generator."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch

from porelab.core.context import RunContext
from porelab.core.runs import Run
from porelab.core.specs.segmentation import GanSpec, SegmentSpec
from porelab.fitting.hardware import Hardware
from porelab.fitting.memory_format import to_channels_last
from porelab.fitting.weights import load_weights
from porelab.imaging.datasets.array_cache import PackedSplit, PackEntry, load_or_build_pack
from porelab.imaging.datasets.mask_synthesis import generate_synthetic_masks
from porelab.imaging.types import Mask, Pixels
from porelab.segmentation.models.pix2pix import Generator


def synthesize_pairs(
    generator: Generator, spec: GanSpec, real_pack: PackedSplit, hardware: Hardware
) -> Iterator[tuple[Pixels, Mask]]:
    """Yield an infinite sequence of images in 0 to 1 with new masks derived from `real_pack`, seeded by `spec.seed`."""
    masks = generate_synthetic_masks(
        real_pack, spec.train_images or len(real_pack), spec.size_px, np.random.default_rng(spec.seed)
    )
    torch.manual_seed(spec.seed)
    # As in the pix2pix paper, batch normalization uses per-batch statistics at inference too.
    hardware.move_to_device(generator).train()
    while True:
        mask_batch = np.stack(list(islice(masks, spec.batch_size)))
        with torch.no_grad(), hardware.create_autocast():
            images = generator(to_channels_last(torch.from_numpy(mask_batch).to(hardware.device)[:, None].float()))
        yield from zip(images[:, 0].cpu().numpy(), mask_batch, strict=True)


def append_synthetic_pairs(real_pack: PackedSplit, run: Run, context: RunContext, hardware: Hardware) -> PackedSplit:
    """Return a cached pack of the training images in `real_pack`, then synthetic pairs from the parent GAN of `run`."""
    spec = run.spec
    assert isinstance(spec, SegmentSpec)
    parent_directory = context.store.get_run_directory(run.parents[0])

    def generate_entries() -> Iterator[PackEntry]:
        parent = parent_directory.load_run()
        assert parent and isinstance(parent.spec, GanSpec)
        for index in range(spec.train_images or len(real_pack)):
            yield PackEntry(real_pack.names[index], real_pack.groups[index], real_pack.get_planes(index))
        generator = Generator(parent.spec.width, parent.spec.size_px)
        generator.load_state_dict(load_weights(parent_directory))
        pairs = islice(synthesize_pairs(generator, parent.spec, real_pack, hardware), spec.extra_pairs)
        for index, (image, mask) in enumerate(pairs):
            quantized_image = np.rint(image * real_pack.white_level)
            planes = np.stack([quantized_image, mask]).astype(real_pack.values.dtype)
            yield PackEntry(f"synthetic/{index}", "synthetic", planes)

    return load_or_build_pack(f"{run.parents[0]}-synthetic-{spec.extra_pairs}", context, generate_entries)
