"""Matching of each image with exactly one mask source, and the names, splits and groups of the resulting pairs."""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from porelab.core.errors import InputError, join_truncated
from porelab.imaging.datasets.layouts.naming import CLEAN_DIRECTORY_PATTERN, MASK_SUFFIX, find_split, normalize_stem
from porelab.imaging.datasets.layouts.pairs import (
    ImageMaskPair,
    MaskSource,
    find_image_files,
    format_relative_path,
    format_stem,
    group_by_stem,
)

PathsByStem = Mapping[str, list[Path]]


def pair_directories(image_directory: Path, mask_directory: Path, split: str | None) -> Iterator[ImageMaskPair]:
    """Apply `match_masks` to the files of both directories."""
    images = group_by_stem(find_image_files(image_directory), image_directory)
    masks = group_by_stem(find_image_files(mask_directory), mask_directory)
    for image_path, mask_source in match_masks(images, masks).items():
        yield build_pair(image_path, mask_source, image_directory, split)


def match_masks(images: PathsByStem, masks: PathsByStem) -> dict[Path, MaskSource]:
    """Return the mask of each of `images`: the one with its stem, apart from affixes such as _mask.

    An image needs no mask in a directory such as clean/ or good/. Raise `InputError` unless every other stem has
    exactly one file in `images` and one in `masks`.
    """
    image_stems = defaultdict(list)
    for stem in images:
        image_stems[normalize_stem(stem)].append(stem)
    masks_by_image: dict[str, list[Path]] = defaultdict(list)
    for stem, paths in masks.items():
        candidates = [stem, MASK_SUFFIX.sub("", stem)]
        if len(similar_stems := image_stems.get(normalize_stem(stem), [])) == 1:
            candidates += similar_stems
        masks_by_image[next((candidate for candidate in candidates if candidate in images), stem)] += paths
    # A directory in which some images have a mask may be incomplete, whatever its name.
    labeled_directories = {stem.rpartition("/")[0] for stem in masks_by_image}
    unmatched_images = [
        str(paths[0])
        for stem, paths in images.items()
        if stem not in masks_by_image and (stem.rpartition("/")[0] in labeled_directories or not _is_clean_stem(stem))
    ]
    if unmatched_images:
        raise InputError(
            f"There is no mask for {join_truncated(unmatched_images)}. Add one of the same name (all black if the "
            "image is clean), or remove the image."
        )
    if unmatched_masks := [str(paths[0]) for stem, paths in masks_by_image.items() if stem not in images]:
        raise InputError(
            f"There is no image for the mask {join_truncated(unmatched_masks)}. Add it, or remove the mask."
        )
    for paths in (*images.values(), *masks_by_image.values()):
        if len(paths) > 1:
            raise InputError(f"{paths[0]} and {paths[1]} have the same name, so the pair is ambiguous. Keep one.")
    return {paths[0]: masks_by_image[stem][0] if stem in masks_by_image else () for stem, paths in images.items()}


def build_pair(image_path: Path, mask_source: MaskSource, image_directory: Path, split: str | None) -> ImageMaskPair:
    """Return the pair that is named by `image_path` within `image_directory`, whose subdirectories are groups."""
    relative_path = format_relative_path(image_path, image_directory)
    name = f"{split}/{relative_path}" if split else relative_path
    group = relative_path.partition("/")[0] if "/" in relative_path else name
    return ImageMaskPair(name, image_path, mask_source, split, group)


def build_pairs(
    root: Path, mask_sources: Mapping[Path, MaskSource], listed_splits: Mapping[Path, str] | None = None
) -> list[ImageMaskPair]:
    """Return a pair for each image of `mask_sources`, in its split from `listed_splits` or else from its directories.

    Raise `InputError` if only some images have a split.
    """
    paths_by_split = defaultdict(list)
    for path in mask_sources:
        split = (listed_splits or {}).get(path) or find_split(path.parent.relative_to(root).parts)
        paths_by_split[split].append(path)
    if None in paths_by_split and len(paths_by_split) > 1:
        raise InputError(
            f"{paths_by_split[None][0]} is outside train/, val/ and test/. Move it into one, or out of {root}."
        )
    pairs = []
    for split, paths in paths_by_split.items():
        image_directory = Path(os.path.commonpath({path.parent for path in paths}))
        pairs += [build_pair(path, mask_sources[path], image_directory, split) for path in paths]
    return pairs


def resolve_listed_splits(paths_by_split: Mapping[str, Collection[Path]]) -> dict[Path, str]:
    """Return the split of each listed image. An image in several lists belongs to the last of train, val and test.

    A list that repeats all training images holds nothing out, so only its other images count.
    """
    training_paths = set(paths_by_split.get("train", ()))
    splits = dict.fromkeys(training_paths, "train")
    for split in ("val", "test"):
        paths = set(paths_by_split.get(split, ()))
        splits |= dict.fromkeys(paths - training_paths if paths >= training_paths else paths, split)
    return splits


class ImageLocator:
    """Resolves the image references of annotation files, which often hold the paths of another computer."""

    def __init__(self, root: Path, image_paths: Iterable[Path]) -> None:
        self._root = root
        self._paths_by_stem = defaultdict(list)
        for path in image_paths:
            self._paths_by_stem[format_stem(path, path.parent)].append(path)

    def find_image(self, reference: str, annotation_path: Path, hints: Sequence[str] = ()) -> Path | None:
        """Return the image with the stem of `reference` whose path matches it best, or None if there is none.

        A directory that is among `hints`, or above `annotation_path`, breaks ties. Raise `InputError` if one remains.
        """
        reference_path = PurePosixPath(reference.replace("\\", "/"))
        context = {name.lower() for name in (*annotation_path.parent.relative_to(self._root).parts, *hints)}

        def score_candidate(path: Path) -> tuple[bool, bool, int, int, bool]:
            directory_names = [name.lower() for name in path.parent.relative_to(self._root).parts]
            reference_names = [name.lower() for name in reference_path.parent.parts]
            name_pairs = zip(reversed(directory_names), reversed(reference_names), strict=False)
            return (
                path.parent == Path(os.path.normpath(annotation_path.parent / reference_path.parent)),
                find_split(directory_names) == find_split(sorted(context)),
                sum(name == reference_name for name, reference_name in name_pairs),
                len(context.intersection(directory_names)),
                path.suffix.lower() == reference_path.suffix.lower(),
            )

        # Label Studio percent-encodes file names.
        name = reference_path.name or annotation_path.name
        stems = [format_stem(Path(Path(spelling).name), Path()) for spelling in (name, unquote(name))]
        candidates = self._paths_by_stem.get(stems[0]) or self._paths_by_stem.get(stems[1], [])
        if len(candidates) < 2:
            return next(iter(candidates), None)
        best_path, second_path, *_ = sorted(candidates, key=score_candidate, reverse=True)
        if score_candidate(best_path) == score_candidate(second_path):
            raise InputError(f"{annotation_path} could refer to both {best_path} and {second_path}. Rename one.")
        return best_path


def _is_clean_stem(stem: str) -> bool:
    return any(map(CLEAN_DIRECTORY_PATTERN.fullmatch, stem.split("/")[:-1]))
