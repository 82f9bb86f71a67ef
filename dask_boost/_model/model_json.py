"""Reads and edits models in XGBoost's JSON format, for what its API has no call for."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xgboost

Document = dict[str, Any]
NO_CATEGORIES: Document = {"enc": [], "feature_segments": [], "sorted_idx": []}
NO_CONSTRAINTS = {"monotone_constraints": "()", "interaction_constraints": ""}
"""The parameters that refer to columns, with their unset values."""
_OF_EACH_NODE = (
    *("left_children", "right_children", "split_indices", "split_conditions", "split_type"),
    *("default_left", "base_weights", "loss_changes", "sum_hessian"),
)


def model_document(booster: xgboost.Booster) -> Document:
    """Return a model as parsed JSON, without its feature names, feature types and attributes.

    Those hold the user's text, which XGBoost does not escape as JSON requires.
    """
    bare = booster.copy()
    strip_metadata(bare)
    return json.loads(bare.save_raw("json"))


def from_document(document: Document, like: xgboost.Booster) -> xgboost.Booster:
    """Return the model that ``model_document`` gave, with the names and settings of another."""
    booster = xgboost.Booster(model_file=bytearray(compact_json(document), "ascii"))
    return with_settings_of(like, booster)


def learner_config(booster: xgboost.Booster) -> Document:
    """Return a model's settings, such as its objective, its device and its kind of booster."""
    return json.loads(booster.save_config())["learner"]


def is_linear(booster: xgboost.Booster) -> bool:
    """Return whether a model is ``gblinear``, and so has no trees."""
    return learner_config(booster)["gradient_booster"]["name"] == "gblinear"


def predicts_in_place(booster: xgboost.Booster) -> bool:
    """Return whether ``inplace_predict`` will do. With dart, XGBoost 3.2 misreads base margins."""
    return learner_config(booster)["gradient_booster"]["name"] == "gbtree"


def count_outputs(booster: xgboost.Booster) -> int:
    """Return the number of margins that a model gives each row."""
    shape = learner_config(booster)["learner_model_param"]
    return max(int(shape["num_class"]), int(shape["num_target"]))


def count_classes(booster: xgboost.Booster) -> int:
    """Return the number of classes of a multiclass model, and 0 for any other."""
    return int(learner_config(booster)["learner_model_param"]["num_class"])


def count_trees(booster: xgboost.Booster, iteration_range: tuple[int, int] = (0, 0)) -> int:
    """Return about how many trees some rounds of a model have. A linear one has none."""
    settings = learner_config(booster)["gradient_booster"]
    trees = int(settings.get("gbtree", settings).get("gbtree_model_param", {}).get("num_trees", 0))
    (start, stop), rounds = iteration_range, booster.num_boosted_rounds()
    return trees * ((stop or rounds) - start) // max(1, rounds)


def strip_metadata(booster: xgboost.Booster) -> None:
    """Remove a model's feature names, feature types and attributes, in place."""
    booster.feature_names = booster.feature_types = None
    booster.set_attr(**dict.fromkeys(booster.attributes()))


def tree_model(document: Document) -> Document:
    """Return the part of a model document that holds the trees (or a linear model's weights)."""
    return _tree_booster(document)["model"]


def tree_params(config: Document) -> Document:
    """Return the tree parameters within a parsed ``save_config()``. A linear model has none."""
    return _tree_booster(config).get("tree_train_param", {})


def concatenate_models(
    first: xgboost.Booster, later: Iterable[xgboost.Booster], categories: Document | None
) -> xgboost.Booster:
    """Return one model with the rounds of ``first``, followed by those of the ``later`` models.

    This is the reverse of slicing. ``categories``, if given, replace those that ``first`` stores.
    """
    document = model_document(first)
    model = tree_model(document)
    if categories:
        model["cats"] = categories
    # Trees are turned into text as they come, which takes a tenth of the memory.
    texts = list(map(compact_json, model["trees"]))
    for part in (tree_model(model_document(booster)) for booster in later):
        model["iteration_indptr"] += [len(texts) + end for end in part["iteration_indptr"][1:]]
        model["tree_info"] += part["tree_info"]
        texts += [
            compact_json(tree | {"id": len(texts) + i}) for i, tree in enumerate(part["trees"])
        ]
    result = with_trees(document, texts)
    result.feature_names, result.feature_types = first.feature_names, first.feature_types
    return result


def with_trees(document: Document, texts: Sequence[str]) -> xgboost.Booster:
    """Return a document's model with other trees, given as JSON. This changes the document."""
    model = tree_model(document)
    model["gbtree_model_param"]["num_trees"] = str(len(texts))
    model["trees"] = "TREES"
    text = compact_json(document).replace('"TREES"', f"[{','.join(texts)}]")
    return xgboost.Booster(model_file=bytearray(text, "ascii"))


def with_other_columns(
    booster: xgboost.Booster, width: int, edit: Callable[[Document], None], categories: Document
) -> xgboost.Booster:
    """Copy a model, giving it ``width`` features and having ``edit`` change each tree to match.

    The copy has ``categories`` as its stored categories, and no feature names, types or
    constraints. It keeps all other parameters.
    """
    document = model_document(booster)
    document["learner"]["learner_model_param"]["num_feature"] = str(width)
    model = tree_model(document)
    if "trees" in model:
        model["cats"] = categories
    for tree in model.get("trees", ()):
        edit(tree)
        tree["tree_param"]["num_feature"] = str(width)
    result = xgboost.Booster(model_file=bytearray(compact_json(document), "ascii"))
    result.set_attr(**booster.attributes())
    config = json.loads(booster.save_config())
    config["learner"]["learner_model_param"]["num_feature"] = str(width)
    tree_params(config).update(NO_CONSTRAINTS)
    result.load_config(json.dumps(config))
    return result


def is_split(tree: Document) -> np.ndarray:
    """Return a mask of the nodes of a tree that are not leaves."""
    return np.array(tree["left_children"]) != -1


def right_categories(tree: Document) -> dict[int, list[int]]:
    """Return the codes that go right, for each node of a tree that splits by category."""
    splits = (tree[f"categories_{name}"] for name in ("nodes", "segments", "sizes"))
    return {
        node: tree["categories"][start : start + size]
        for node, start, size in zip(*splits, strict=True)
    }


def edit_right_categories(tree: Document, edit: Callable[[int, list[int]], list[int]]) -> None:
    """Replace each of a tree's ``right_categories`` by ``edit(node, codes)``."""
    rights = {node: edit(node, codes) for node, codes in right_categories(tree).items()}
    _set_right_categories(tree, rights)


def swap_children(tree: Document, node: int) -> None:
    """Have a node's two subtrees change places. XGBoost needs the left child to come first."""
    left, right = tree["left_children"][node], tree["right_children"][node]
    for name in _OF_EACH_NODE:
        # With vector leaves, a node has several base weights.
        by_node = np.reshape(tree[name], (len(tree["parents"]), -1))
        by_node[[left, right]] = by_node[[right, left]]
        tree[name] = by_node.ravel().tolist()
    for child in (left, right):
        if tree["left_children"][child] != -1:
            for name in ("left_children", "right_children"):
                tree["parents"][tree[name][child]] = child
    moved = {left: right, right: left}
    rights = right_categories(tree).items()
    _set_right_categories(tree, {moved.get(number, number): codes for number, codes in rights})


def _set_right_categories(tree: Document, rights: Mapping[int, list[int]]) -> None:
    tree["categories_nodes"] = sorted(rights)
    in_order = [rights[node] for node in tree["categories_nodes"]]
    tree["categories"] = list(itertools.chain(*in_order))
    tree["categories_sizes"] = list(map(len, in_order))
    tree["categories_segments"] = [0, *itertools.accumulate(map(len, in_order))][:-1]


def stored_categories(booster: xgboost.Booster) -> Document | None:
    """Return the names of a model's categories, in the form in which XGBoost stores them."""
    return tree_model(model_document(first_rounds(booster, 1))).get("cats")


def without_rounds(booster: xgboost.Booster, width: int | None = None) -> xgboost.Booster:
    """Return a model with this one's settings, which predicts only its intercept or base margins.

    With ``width``, it takes that many nameless columns.
    """
    document = model_document(first_rounds(booster, 1))
    model, shape = tree_model(document), document["learner"]["learner_model_param"]
    columns = int(shape["num_feature"])
    if "trees" in model:
        model |= {"trees": [], "tree_info": [], "iteration_indptr": [0]}
        model["gbtree_model_param"]["num_trees"] = "0"
        for section in (model, document["learner"]["gradient_booster"]):
            section |= {"weight_drop": []} if "weight_drop" in section else {}
    else:
        outputs = len(model["weights"]) // (columns + 1)
        model["weights"] = [0.0] * outputs * ((width or columns) + 1)
    if width:
        shape["num_feature"] = str(width)
        model |= {"cats": NO_CATEGORIES} if "cats" in model else {}
    empty = xgboost.Booster(model_file=bytearray(compact_json(document), "ascii"))
    return empty if width else with_settings_of(booster, empty)


def intercept_margins(booster: xgboost.Booster) -> np.ndarray:
    """Return the margins that a model of plain trees starts from.

    They come from a round whose leaves are zero, because XGBoost 3.2 does not turn ``base_score``
    into a margin in a model that has no trees.
    """

    def set_to_zero(tree: Document) -> None:
        # A node that was pruned away is marked by its column.
        tree["split_indices"] = np.where(is_split(tree), 0, tree["split_indices"]).tolist()
        tree["split_conditions"] = [0.0] * len(tree["split_conditions"])

    idle = with_other_columns(booster[:1], 1, set_to_zero, NO_CATEGORIES)
    return idle.inplace_predict(np.zeros((1, 1)), predict_type="margin").ravel()


def first_rounds(booster: xgboost.Booster, rounds: int) -> xgboost.Booster:
    """Return a model with at most so many rounds and the same attributes. 0 stands for all."""
    if is_linear(booster) or not 0 < rounds < booster.num_boosted_rounds():
        return booster
    part = booster[:rounds]
    part.set_attr(**booster.attributes())
    return part


def with_settings_of(source: xgboost.Booster, booster: xgboost.Booster) -> xgboost.Booster:
    """Give ``booster`` the names, attributes and configuration of ``source``, and return it."""
    booster.feature_names, booster.feature_types = source.feature_names, source.feature_types
    booster.set_attr(**source.attributes())
    booster.load_config(source.save_config())
    return booster


def _tree_booster(document: Document) -> Document:
    booster = document["learner"]["gradient_booster"]
    return booster.get("gbtree", booster)  # Dart wraps its trees.


def compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))


def leaf_values(booster: xgboost.Booster) -> np.ndarray:
    """Return the distinct values in the leaves of a model's trees, in increasing order."""
    values: list[float] = []
    for tree in tree_model(model_document(booster))["trees"]:
        pairs = zip(tree["split_conditions"], tree["left_children"], strict=True)
        values += tree.get("leaf_weights") or [value for value, child in pairs if child == -1]
    return np.unique(np.array(values, np.float32))


def last_round_sizes(booster: xgboost.Booster) -> list[int]:
    """Return the number of nodes in each tree of a model's last round. A linear one has none."""
    if is_linear(booster):
        return []
    last = booster[booster.num_boosted_rounds() - 1 :]
    return [len(tree["left_children"]) for tree in tree_model(model_document(last))["trees"]]
