"""Conversion of a forest's trees to and from arrays. Pickle and skops files depend on the scikit-learn version."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.tree import DecisionTreeClassifier

from porelab.core.specs.poretypes import CLASSES
from porelab.imaging.types import Pixels
from porelab.poretypes.features import FEATURE_NAMES

LEAF = -1
TREE_ATTRIBUTE_BY_FIELD = {
    "left_child": "children_left",
    "right_child": "children_right",
    "feature": "feature",
    "threshold": "threshold",
}


def serialize_trees(forest: RandomForestClassifier) -> dict[str, Pixels]:
    """Return the concatenated node arrays of `forest`, with class fractions as "shares" and node counts as "sizes"."""
    trees = [estimator.tree_ for estimator in forest.estimators_]
    arrays = {
        field: np.concatenate([getattr(tree, attribute) for tree in trees])
        for field, attribute in TREE_ATTRIBUTE_BY_FIELD.items()
    }
    class_fractions = np.zeros((len(arrays["feature"]), len(CLASSES)), np.float32)
    class_fractions[:, forest.classes_] = np.concatenate([tree.value[:, 0] for tree in trees])
    node_counts = np.array([tree.node_count for tree in trees])
    return arrays | {"shares": class_fractions, "sizes": node_counts}


def deserialize_trees(arrays: Mapping[str, Pixels]) -> Iterator[tuple[Any, Pixels]]:
    """Yield each tree in `arrays` as a compiled scikit-learn tree, with the class fractions of its nodes.

    Raise `ValueError` if a tree is empty or has an index out of range.
    """
    feature_count = len(FEATURE_NAMES)
    # A minimal fitted tree supplies the node layout of the installed scikit-learn version.
    template = DecisionTreeClassifier().fit(np.eye(len(CLASSES), feature_count), range(len(CLASSES))).tree_
    tree_class, constructor_arguments, template_state = template.__reduce__()
    for tree_index, (end, node_count) in enumerate(zip(np.cumsum(arrays["sizes"]), arrays["sizes"], strict=True)):
        node_range = slice(end - node_count, end)
        nodes = np.zeros(node_count, template_state["nodes"].dtype)
        # Each node is initialized from the template's root or last leaf, which fills the fields that are not stored.
        nodes[:] = template_state["nodes"][np.where(arrays["left_child"][node_range] == LEAF, -1, 0)]
        for field in TREE_ATTRIBUTE_BY_FIELD:
            nodes[field] = arrays[field][node_range]
        split_indices = np.flatnonzero(nodes["left_child"] != LEAF)
        children = np.stack([nodes["left_child"], nodes["right_child"]])[:, split_indices]
        # scikit-learn does not check these indices, so an untrusted file could make it read arbitrary memory.
        are_children_valid = ((children > split_indices) & (children < node_count)).all()
        are_features_valid = np.isin(nodes["feature"][split_indices], range(feature_count)).all()
        if not (node_count and are_children_valid and are_features_valid):
            raise ValueError(
                f"tree {tree_index} has a child or feature index out of range "
                f"(node_count={node_count}, feature_count={feature_count})"
            )
        tree = tree_class(*constructor_arguments)
        class_fractions = arrays["shares"][node_range]
        values = class_fractions[:, None].astype(float)
        tree.__setstate__(template_state | {"node_count": node_count, "nodes": nodes, "values": values})
        yield tree, class_fractions
