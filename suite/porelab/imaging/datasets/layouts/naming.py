"""The conventions by which directory and file names state a split, or mark an image or a mask."""

import re
from collections.abc import Iterable

SPLITS_BY_DIRECTORY_NAME = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
IMAGE_DIRECTORY_NAMES = ("images", "image", "imgs", "img")
MASK_DIRECTORY_NAMES = ("masks", "mask", "labels", "label", "annotations", "gt", "ground_truth", "groundtruth")

MASK_SUFFIX = re.compile(r"[_-](mask|label)$")
"""The suffixes that mark a mask even if no image matches it. `normalize_stem` knows more."""
CLEAN_DIRECTORY_PATTERN = re.compile(r"clean|good|ok|normal|(no|non)[ _-]?defect(s|ive)?|defect[ _-]?free")
CHANNEL_SUFFIX = re.compile(r"_\d{4}$")
"""nnU-Net appends the channel index to the name of an image."""

_SPLIT = "|".join(SPLITS_BY_DIRECTORY_NAME)
_IMAGE_WORD = r"images?|imgs?|jpegimages|raw|originals?|inputs?|photos?"
_MASK_WORD = (
    r"masks?|labels?|lab|lbls?|annotations?|annots?|anns?|gts?|ground[ _-]?truths?|segmentations?|segs?|targets?"
)
# For example masks, train_masks, trainannot, masks_train and ann_dir.
_DIRECTORY_PATTERN = re.compile(
    rf"(?:(?P<prefix>{_SPLIT})[ _-]?)?(?:(?P<mask>{_MASK_WORD}|segmentationclass(?:png)?|labelst[rs])|{_IMAGE_WORD})"
    rf"(?:[ _-]?(?P<suffix>{_SPLIT})|_dir)?"
)
_SPLIT_PATTERN = re.compile(rf"({_SPLIT})(20\d\d)?")
# ilastik appends "_Simple Segmentation", and Cellpose "_cp_masks".
_MASK_AFFIX = re.compile(rf"[ ._-](simple |cp_)?({_MASK_WORD})$|^({_MASK_WORD})([ _-]|(?=\d))")
_IMAGE_AFFIX = re.compile(rf"[ ._-]({_IMAGE_WORD})$|^({_IMAGE_WORD})([ _-]|(?=\d))|\.(jpe?g|png|tiff?|bmp)$")


def find_split(names: Iterable[str]) -> str | None:
    """Return the split of the first of `names` that states one, such as valid, train2017 or test_images."""
    for name in map(str.lower, names):
        if split_match := _SPLIT_PATTERN.fullmatch(_remove_role(name)):
            return SPLITS_BY_DIRECTORY_NAME[split_match[1]]
    return None


def is_in_mask_directory(stem: str) -> bool:
    """Return whether a directory of `stem`, a lowercase relative path, is named for masks."""
    return any(name_match["mask"] for name_match in _match_role_directories(stem))


def is_in_image_directory(stem: str) -> bool:
    """Return whether a directory of `stem`, a lowercase relative path, is named for images."""
    return any(not name_match["mask"] for name_match in _match_role_directories(stem))


def remove_role_directories(stem: str) -> str:
    """Return `stem` without its image and mask directories: train_images/x and train/masks/x both give train/x."""
    *directory_names, name = stem.split("/")
    return "/".join([*filter(None, map(_remove_role, directory_names)), name])


def has_mask_affix(stem: str) -> bool:
    """Return whether the file name of `stem` starts or ends with a word for a mask, as in mask_1 or x_gt."""
    return bool(_MASK_AFFIX.search(stem.rpartition("/")[2]))


def normalize_stem(stem: str) -> str:
    """Return `stem` without the affixes that mark an image or a mask: img_1, mask_1, 1_gt and 1.jpg all give 1."""
    directory, separator, name = stem.rpartition("/")
    return directory + separator + _IMAGE_AFFIX.sub("", _MASK_AFFIX.sub("", name))


def _match_role_directories(stem: str) -> Iterable[re.Match[str]]:
    return filter(None, map(_DIRECTORY_PATTERN.fullmatch, stem.split("/")[:-1]))


def _remove_role(directory_name: str) -> str:
    name_match = _DIRECTORY_PATTERN.fullmatch(directory_name)
    return (name_match["prefix"] or name_match["suffix"] or "") if name_match else directory_name
