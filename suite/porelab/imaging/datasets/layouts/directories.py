"""The layouts of user data: masks in a sibling directory or beside their images, with or without splits."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from porelab.core.errors import InputError
from porelab.imaging.datasets.layouts.matching import build_pair, build_pairs, match_masks, pair_directories
from porelab.imaging.datasets.layouts.naming import (
    IMAGE_DIRECTORY_NAMES,
    MASK_DIRECTORY_NAMES,
    MASK_SUFFIX,
    SPLITS_BY_DIRECTORY_NAME,
    has_mask_affix,
    is_in_mask_directory,
    normalize_stem,
    remove_role_directories,
)
from porelab.imaging.datasets.layouts.paired_masks import find_paired_masks
from porelab.imaging.datasets.layouts.pairs import ImageMaskPair, find_image_files, group_by_stem, list_subdirectories


def find_pairs(root: Path) -> Iterator[ImageMaskPair]:
    """Yield the pairs under `root`. Raise `InputError` if the layout is ambiguous or a file has no counterpart."""
    if top_level_directories := _find_image_and_mask_directories(root):
        image_root, mask_root = top_level_directories
        mask_directories = _find_split_directories(mask_root)
        for split, image_directory in _find_split_directories(image_root).items():
            if split not in mask_directories:
                raise InputError(
                    f"{image_root} and {mask_root} must have the same train/, val/ and test/ directories, or none."
                )
            yield from pair_directories(image_directory, mask_directories[split], split)
        return
    if nested_pairs := _pair_nested_directories(root):
        yield from nested_pairs
        return
    for split, split_directory in _find_split_directories(root).items():
        nested_directories = _find_image_and_mask_directories(split_directory) if split else None
        if nested_directories:
            yield from pair_directories(*nested_directories, split)
        else:
            yield from _pair_adjacent_files(split_directory, split)


def has_masks(root: Path) -> bool:
    """Return whether any image file under `root` has a mask suffix, lies in a mask directory, or is another's mask."""
    paths = list(find_image_files(root))
    return any(
        MASK_SUFFIX.search(stem) or not set(stem.split("/")[:-1]).isdisjoint(MASK_DIRECTORY_NAMES)
        for stem in group_by_stem(paths, root)
    ) or bool(find_paired_masks(paths, root))


def find_unlabeled_images(root: Path) -> Iterator[ImageMaskPair]:
    """Yield each image under `root` as a pair with an empty mask."""
    for split, split_directory in _find_split_directories(_find_common_directory(root)).items():
        directory = _find_common_directory(split_directory)
        images = group_by_stem(find_image_files(directory), directory)
        yield from (build_pair(path, (), directory, split) for path in match_masks(images, images))


def _find_common_directory(directory: Path) -> Path:
    """Return the deepest directory that contains all image files under `directory`."""
    children = list({directory / path.relative_to(directory).parts[0] for path in find_image_files(directory)})
    if len(children) == 1 and children[0].is_dir():
        return _find_common_directory(children[0])
    return directory


def _find_image_and_mask_directories(parent: Path) -> tuple[Path, Path] | None:
    subdirectories = list_subdirectories(parent)
    image_candidates = [subdirectories[name] for name in IMAGE_DIRECTORY_NAMES if name in subdirectories]
    mask_candidates = [subdirectories[name] for name in MASK_DIRECTORY_NAMES if name in subdirectories]
    mask_candidates = [path for path in mask_candidates if any(find_image_files(path))] or mask_candidates[:1]
    for role, candidates in (("images", image_candidates), ("masks", mask_candidates)):
        if len(candidates) > 1:
            raise InputError(
                f"Both {candidates[0]} and {candidates[1]} could contain the {role}. Rename the one that does not."
            )
    if not mask_candidates:
        return None
    if not image_candidates:
        # The image directory may have any name if it is the only other one with image files.
        image_candidates = [
            path for path in subdirectories.values() if path not in mask_candidates and any(find_image_files(path))
        ]
        if len(image_candidates) != 1:
            raise InputError(f"{mask_candidates[0]} needs a directory images/ beside it.")
    return image_candidates[0], mask_candidates[0]


def _pair_nested_directories(root: Path) -> list[ImageMaskPair]:
    """Pair files whose paths differ only in an image or mask directory at any depth: a/images/x with a/masks/x.

    Return nothing if no such pair exists, or if a split directory of `root` has one of `MASK_DIRECTORY_NAMES`.
    """
    for name, directory in list_subdirectories(root).items():
        if name in SPLITS_BY_DIRECTORY_NAME and _find_image_and_mask_directories(directory):
            return []
    images: dict[str, list[Path]] = defaultdict(list)
    masks: dict[str, list[Path]] = defaultdict(list)
    directory = _find_common_directory(root)
    for stem, paths in group_by_stem(find_image_files(directory), directory).items():
        (masks if is_in_mask_directory(stem) else images)[remove_role_directories(stem)] += paths
    if set(map(normalize_stem, masks)).isdisjoint(map(normalize_stem, images)):
        return []
    return build_pairs(root, match_masks(images, masks))


def _find_split_directories(parent: Path) -> dict[str | None, Path]:
    """Return the subdirectories of `parent` by split, or `{None: parent}` if it has none."""
    split_directories: dict[str | None, Path] = {}
    for name, directory in list_subdirectories(parent).items():
        if split := SPLITS_BY_DIRECTORY_NAME.get(name):
            if split in split_directories:
                raise InputError(f"{directory} and {split_directories[split]} name the same split. Keep one.")
            split_directories[split] = directory
    if not split_directories:
        return {None: parent}
    for path in find_image_files(parent):
        if parent / path.relative_to(parent).parts[0] not in split_directories.values():
            raise InputError(f"{path} is outside train/, val/ and test/. Move it into one, or out of {parent}.")
    return split_directories


def _pair_adjacent_files(directory: Path, split: str | None) -> Iterator[ImageMaskPair]:
    """Pair the image x with x_mask.png, x_gt.png, mask_x.png or the like, and x.jpg with x.png."""
    directory = _find_common_directory(directory)
    images: dict[str, list[Path]] = {}
    masks: dict[str, list[Path]] = defaultdict(list)
    paths_by_stem = group_by_stem(find_image_files(directory), directory)
    image_stems = {normalize_stem(stem) for stem in paths_by_stem if not has_mask_affix(stem)}
    masked_stems = {MASK_SUFFIX.sub("", stem) for stem in paths_by_stem if MASK_SUFFIX.search(stem)}
    for stem, paths in paths_by_stem.items():
        # x_seg is an image if it has a mask of its own.
        is_single_file = len(paths) == 1 and stem not in masked_stems
        if MASK_SUFFIX.search(stem) or (
            is_single_file and has_mask_affix(stem) and normalize_stem(stem) in image_stems
        ):
            masks[stem] += paths
        else:
            images[stem] = paths
    for stem, paths in images.items():
        suffixes = sorted(path.suffix.lower() for path in paths)
        if stem not in masked_stems and suffixes in ([".jpg", ".png"], [".jpeg", ".png"]):
            jpeg_path, png_path = sorted(paths, key=lambda path: path.suffix.lower())
            images[stem], masks[stem] = [jpeg_path], [png_path]
    if images and not masks:
        raise InputError(
            f"{directory} has images but no masks. Add a directory masks/ beside images/, or x_mask.png beside each x."
        )
    return (build_pair(path, mask, directory, split) for path, mask in match_masks(images, masks).items())
