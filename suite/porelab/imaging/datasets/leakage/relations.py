"""The relations between images that show the same scene, from their file names, fingerprints and pixels."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import NamedTuple

from porelab.imaging.datasets.duplicates import parse_fingerprint
from porelab.imaging.datasets.leakage.candidates import Candidate, find_candidates
from porelab.imaging.datasets.leakage.disjoint_sets import DisjointSets, pair_equal_keys
from porelab.imaging.datasets.leakage.features import create_working_image
from porelab.imaging.datasets.leakage.seams import find_seams
from porelab.imaging.datasets.leakage.verification import compare_images
from porelab.imaging.datasets.leakage.whole_frames import find_duplicates
from porelab.imaging.types import Pixels

VERSION = 1
"""Raise it when the result of `find_relations` changes, because that is cached."""
IDENTICAL = "identical"
DUPLICATE = "duplicate"
SAME_SOURCE = "same source"
TRANSFORMED_COPY = "transformed copy"
OVERLAP = "overlap"
WHOLE_FRAME_RELATIONS = (IDENTICAL, DUPLICATE)

ROBOFLOW_NAME_PATTERN = re.compile(r"(.+)\.rf\.[0-9a-z]{16,}\.\w+", re.IGNORECASE)
MAX_COPIES_PER_SOURCE = 50
"""Roboflow's limit. A more frequent source name is a generic one, such as image.jpg."""
MAX_FAILURES_PER_IMAGE = 2
MIN_WEAK_CANDIDATE_COUNT = 200
VERIFICATION_THREAD_COUNT = 4
CACHED_IMAGE_COUNT = 256

Relation = tuple[int, int, str]
"""The lower index, the higher index, and one of the relation names above."""


class IndexedImage(NamedTuple):
    """The properties of an image that determine its relations. `split` is the one that the user gave."""

    file_name: str
    digest: str
    fingerprint: str
    split: str | None
    has_defect: bool


def find_relations(images: Sequence[IndexedImage], read_image: Callable[[int], Pixels]) -> list[Relation]:
    """Return the sorted relations among `images`. `read_image` returns the gray levels at an index, in any thread.

    Within one split, a relation may be omitted if other relations connect its images.
    """
    fingerprints = [parse_fingerprint(image.fingerprint) for image in images]
    # The first detector that finds a pair names its relation.
    edges_by_relation = {
        IDENTICAL: pair_equal_keys([image.digest for image in images]),
        DUPLICATE: find_duplicates([fingerprint.frame_signs for fingerprint in fingerprints]),
        SAME_SOURCE: pair_equal_keys(_parse_source_names(images)),
        OVERLAP: find_seams([fingerprint.line_checksums for fingerprint in fingerprints]),
    }
    relations: dict[tuple[int, int], str] = {}
    for relation, edges in edges_by_relation.items():
        for first, second in edges:
            relations.setdefault(
                (first, second), IDENTICAL if images[first].digest == images[second].digest else relation
            )
    candidates = find_candidates([fingerprint.features for fingerprint in fingerprints])
    strong_count = sum(candidate.is_strong for candidate in candidates)
    relations |= _verify_candidates(candidates[:strong_count], images, relations, read_image)
    # Most weak candidates are chance matches, and worth verifying only in a data set that has related images.
    if relations:
        weak_candidates = candidates[strong_count:][: MIN_WEAK_CANDIDATE_COUNT + len(images) // 20]
        relations |= _verify_candidates(weak_candidates, images, relations, read_image)
    return sorted((first, second, relation) for (first, second), relation in relations.items())


def _parse_source_names(images: Sequence[IndexedImage]) -> list[str | None]:
    """Return the name of the upload from which Roboflow derived each image, or None."""
    matches = [ROBOFLOW_NAME_PATTERN.fullmatch(image.file_name) for image in images]
    names = [match[1] if match else None for match in matches]
    counts = Counter(names)
    return [name if counts[name] <= MAX_COPIES_PER_SOURCE else None for name in names]


def _verify_candidates(
    candidates: Sequence[Candidate],
    images: Sequence[IndexedImage],
    known_relations: dict[tuple[int, int], str],
    read_image: Callable[[int], Pixels],
) -> dict[tuple[int, int], str]:
    """Return the relation of each of `candidates` that is new and that its pixels confirm.

    Each round verifies in parallel the candidates that are needed even if all others of the round succeed, so the
    result does not depend on thread timing. The limit on failures keeps the work linear in the number of images.
    """

    @lru_cache(CACHED_IMAGE_COUNT)
    def read_working_image(index: int) -> Pixels:
        return create_working_image(read_image(index))

    def verify_candidate(candidate: Candidate) -> str | None:
        first, second = candidate.first, candidate.second
        comparison = compare_images(read_working_image(first), read_working_image(second), candidate)
        # Without a defect, equal structures may be no more than a common layout of coupons.
        are_defective = images[first].has_defect and images[second].has_defect
        if comparison.has_same_texture or (comparison.has_same_structures and are_defective):
            return TRANSFORMED_COPY if comparison.is_concentric else OVERLAP
        return None

    verified: dict[tuple[int, int], str] = {}
    failure_counts: Counter[tuple[int, str | None]] = Counter()
    pending = [candidate for candidate in candidates if candidate[:2] not in known_relations]
    with ThreadPoolExecutor(VERIFICATION_THREAD_COUNT) as pool:
        while pending:
            edges = [(a, b) for a, b in [*known_relations, *verified] if images[a].split == images[b].split]
            batch, pending = _select_batch(pending, images, edges, failure_counts)
            batch.sort(key=lambda candidate: candidate[:2])  # For the cache of images.
            for candidate, relation in zip(batch, pool.map(verify_candidate, batch), strict=True):
                if relation:
                    verified[candidate.first, candidate.second] = relation
                else:
                    failure_counts.update(_get_failure_keys(candidate, images))
    return verified


def _select_batch(
    candidates: Sequence[Candidate],
    images: Sequence[IndexedImage],
    edges: Sequence[tuple[int, int]],
    failure_counts: Counter[tuple[int, str | None]],
) -> tuple[list[Candidate], list[Candidate]]:
    """Return the `candidates` to verify now, and those to defer. `edges` are the known relations within splits."""
    connected, tentative = DisjointSets(len(images), edges), DisjointSets(len(images), edges)
    attempt_counts = failure_counts.copy()
    batch, deferred = [], []
    for candidate in candidates:
        first, second = candidate.first, candidate.second
        keys = _get_failure_keys(candidate, images)
        if connected.find_root(first) == connected.find_root(second):
            continue
        if min(failure_counts[key] for key in keys) >= MAX_FAILURES_PER_IMAGE:
            continue
        has_attempts_left = min(attempt_counts[key] for key in keys) < MAX_FAILURES_PER_IMAGE
        if has_attempts_left and (images[first].split != images[second].split or tentative.merge_sets(first, second)):
            attempt_counts.update(keys)
            batch.append(candidate)
        else:
            deferred.append(candidate)
    return batch, deferred


def _get_failure_keys(candidate: Candidate, images: Sequence[IndexedImage]) -> list[tuple[int, str | None]]:
    """Failures count per image and split of its counterpart, so that those within a split cannot hide a leak."""
    return [(candidate.first, images[candidate.second].split), (candidate.second, images[candidate.first].split)]
