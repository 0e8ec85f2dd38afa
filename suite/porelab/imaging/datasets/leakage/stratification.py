"""The stratified draw of held-out splits from the training groups."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from porelab.core.files import hash_value

HELD_OUT_FRACTION = 0.1


def draw_held_out_groups(
    indices_by_group: Mapping[str, list[int]],
    has_defect: Sequence[bool],
    classes: Sequence[str] | None,
    splits: Sequence[str],
) -> dict[str, str]:
    """Return the split of each drawn group. There must be more groups than `splits`.

    Each of `splits` takes `HELD_OUT_FRACTION` of each stratum, in a fixed pseudo-random order of the group names. The
    strata are the `classes` of the images or, without any, the groups with and without a defect.
    """
    sizes = {group: len(indices_by_group[group]) for group in sorted(indices_by_group, key=hash_value)}
    strata: dict[str | bool, list[str]] = defaultdict(list)
    for group in sizes:
        indices = indices_by_group[group]
        if classes:
            strata[Counter(classes[index] for index in indices).most_common(1)[0][0]].append(group)
        else:
            strata[any(has_defect[index] for index in indices)].append(group)

    drawn: dict[str, str] = {}
    for key, stratum in strata.items():
        target_count = HELD_OUT_FRACTION * sum(sizes[group] for group in stratum)
        for split in splits:
            remaining = [group for group in stratum if group not in drawn]
            drawn_count = 0
            for group in remaining[:-1]:
                if abs(drawn_count + sizes[group] - target_count) < abs(drawn_count - target_count):
                    drawn_count += sizes[group]
                    drawn[group] = split
            # Every split needs defects and every class, but it can do without clean images.
            if key is not False and not drawn_count and len(remaining) > 1:
                drawn[min(remaining, key=sizes.__getitem__)] = split
    for split in splits:
        if split not in drawn.values():
            remaining = [group for group in sizes if group not in drawn]
            drawn[min(remaining, key=lambda group: (has_defect[indices_by_group[group][0]], sizes[group]))] = split
    return drawn
