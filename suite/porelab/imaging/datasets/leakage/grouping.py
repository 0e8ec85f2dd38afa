"""The groups and classes that the names of subdirectories and files state."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from porelab.core.errors import InputError, join_truncated
from porelab.core.specs.base import DataSelection
from porelab.imaging.datasets.layouts.pairs import ImageMaskPair

CLASS_WORD_PATTERN = re.compile(
    r"(non?|un|micro|macro)?(clean|good|ok|okay|nok|ng|bad|normal|abnormal|anomal(y|ies|ous)|defect(ive|free)?|faulty?"
    r"|healthy|intact|damaged?|flaw(ed|less)?|pass|fail|pos(itive)?|neg(ative)?|background|empty|free|none|dense|class"
    r"|category|type|pore|porous|porosity|gas|keyhol(e|ing)|lof|lack|lackoffusion|fus(ed|ion)|melted|void|hole|blowhole"
    r"|crack(ed|ing)?|inclusion|scratch|patch|crazing|pit(ted|ting)?|spatter|balling|swelling|delamination|dent"
    r"|shrinkage|slag|corrosion|rust|contamination|streak(ing)?|hopping|break|fray|uneven)(e?s)?"
)
GROUP_WORD_PATTERN = re.compile(
    r"(build|specimen|sample|coupon|cube|part|plate|job|batch|lot|run|scan|print|session|day|series|scene|site|machine"
    r"|experiment|trial|stack|volume|section|layer)s?"
)
MAX_CLASS_COUNT = 20


class NamedGroups(NamedTuple):
    """The group and class of each pair according to its path, and the sentences that explain them."""

    groups: list[str]
    classes: list[str] | None
    """None unless the subdirectories are classes. It is empty for a pair outside any subdirectory."""
    pattern_matches: list[str] | None
    """None without `group_pattern`."""
    explanations: list[str]


def find_named_groups(
    pairs: Sequence[ImageMaskPair], has_defect: Sequence[bool], selection: DataSelection, error_context: str
) -> NamedGroups:
    """Apply `subdirectories` and `group_pattern` of `selection` to `pairs`, and infer the former if it is None.

    Raise `InputError`, starting with `error_context`, if that is impossible or the pattern is invalid or unmatched.
    """
    directories = [_list_directories(pair) for pair in pairs]
    defect_flags_by_directory = defaultdict(list)
    for names, is_defective in zip(directories, has_defect, strict=True):
        if names:
            defect_flags_by_directory[names[0]].append(is_defective)
    subject = f"The subdirectories {join_truncated(sorted(defect_flags_by_directory))}"
    role: str | None = selection.subdirectories
    reason = "as `subdirectories` states"
    if not role and {"val", "test"} <= {pair.split for pair in pairs}:
        role, reason = "groups", "because all splits are given"
    if not role:
        role, reason = _infer_role(defect_flags_by_directory)
    if not role and selection.group_pattern is not None:
        role, reason = "classes", "because `group_pattern` defines the groups"
    if not role:
        raise InputError(
            f"{error_context}: {subject} could be builds or specimens, or classes. In the job's entry under [data], "
            'add subdirectories = "groups" to hold out each one whole, or subdirectories = "classes" to put a part '
            "of each into every split."
        )

    groups, classes, explanations = [pair.group for pair in pairs], None, []
    if defect_flags_by_directory and role == "classes":
        classes = [names[0] if names else "" for names in directories]
        # In clean/build1/ and crack/build1/, the second level is the group.
        groups = [
            names[1] if len(names) > 1 else pair.name if names else pair.group
            for pair, names in zip(pairs, directories, strict=True)
        ]
        explanations.append(f"{subject} are classes, {reason}. Each is stratified over the splits.")
    elif defect_flags_by_directory:
        explanations.append(f"{subject} are groups, {reason}. None is divided when a split is assigned.")
    if selection.group_pattern is None:
        return NamedGroups(groups, classes, None, explanations)
    matches = _match_file_names(pairs, selection.group_pattern, error_context)
    explanations.append(f"`group_pattern` gives {len(set(matches))} groups: {join_truncated(sorted(set(matches)))}.")
    return NamedGroups(groups, classes, matches, explanations)


def _list_directories(pair: ImageMaskPair) -> list[str]:
    """Return the directories in the name of `pair` below its split; none if its layout does not group by them."""
    names = pair.name.removeprefix(f"{pair.split}/").split("/")[:-1]
    return names if names and names[0] == pair.group else []


def _infer_role(defect_flags_by_directory: Mapping[str, list[bool]]) -> tuple[str | None, str]:
    """Return "groups", "classes" or None, and the reason. The flags tell which images have a defect."""
    names = list(defect_flags_by_directory)
    if not 1 < len(names) <= MAX_CLASS_COUNT:
        return "groups", "judging by their number"
    words_by_name = [re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).lower()) for name in names]
    is_class_name = [any(map(CLASS_WORD_PATTERN.fullmatch, words)) for words in words_by_name]
    has_group_word = [any(map(GROUP_WORD_PATTERN.fullmatch, words)) for words in words_by_name]
    is_identifier = [
        has_word or bool(re.search(r"\d|^.$", name)) for name, has_word in zip(names, has_group_word, strict=True)
    ]
    is_clean = [not any(flags) for flags in defect_flags_by_directory.values()]
    is_mixed = [any(flags) and not all(flags) for flags in defect_flags_by_directory.values()]

    if any(is_class_name):
        stems = [re.sub(r"\d+", "", name).lower() for name in names]
        # crack_01 and crack_02 are two specimens of one class, but class1 and class2 are two classes.
        has_numbered_class = any(stems.count(stem) > 1 and not re.match("class|type|categ", stem) for stem in stems)
        has_numbered_group = any(
            has_word and re.search(r"\d", name) for name, has_word in zip(names, has_group_word, strict=True)
        )
        if all(is_identifier) and (has_numbered_class or has_numbered_group):
            return "groups", "judging by their names"
        has_group_name = any(is_identifier[index] and not is_class_name[index] for index in range(len(names)))
        is_confirmed = 2 * sum(is_class_name) >= len(names) or (any(is_clean) and not any(is_mixed))
        return "classes" if is_confirmed and not has_group_name else None, "judging by their names"
    if any(is_mixed):
        return "groups", "because they mix clean and defective images"
    # 0/ with clean images beside 1/ with defective ones may well be classes.
    are_labels = any(is_clean) and not all(is_clean) and all(len(name) == 1 for name in names)
    return "groups" if 2 * sum(is_identifier) >= len(names) and not are_labels else None, "judging by their names"


def _match_file_names(pairs: Sequence[ImageMaskPair], pattern: str, error_context: str) -> list[str]:
    """Return the capture groups of `pattern` in each file name, or the complete match if it has none."""
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise InputError(f"{error_context}: group_pattern '{pattern}' is not a regular expression: {error}.") from None
    keys = []
    for pair in pairs:
        match = expression.search(pair.name.rpartition("/")[2])
        parts = (match.groups() or [match[0]]) if match else []
        keys.append("-".join(part for part in parts if part))
    if unmatched_names := [pair.name for pair, key in zip(pairs, keys, strict=True) if not key]:
        raise InputError(
            f"{error_context}: group_pattern '{pattern}' matches no text in the file name of "
            f"{join_truncated(unmatched_names)}. Change the pattern, or rename the files."
        )
    return keys
