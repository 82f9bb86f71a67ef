"""Reads and edits models in XGBoost's JSON format, for what its API has no call for."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import xgboost

Document = dict[str, Any]


def model_document(booster: xgboost.Booster) -> Document:
    """Return a model as parsed JSON, without its feature names, feature types and attributes.

    Those hold the user's text, which XGBoost does not escape as JSON requires.
    """
    bare = booster.copy()
    strip_metadata(bare)
    return json.loads(bare.save_raw("json"))


def learner_config(booster: xgboost.Booster) -> Document:
    """Return a model's settings, such as its objective, its device and its kind of booster."""
    return json.loads(booster.save_config())["learner"]


def is_linear(booster: xgboost.Booster) -> bool:
    """Return whether a model is ``gblinear``, and so has no trees."""
    return learner_config(booster)["gradient_booster"]["name"] == "gblinear"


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
    texts = list(map(_compact_json, model["trees"]))
    for part in (tree_model(model_document(booster)) for booster in later):
        model["iteration_indptr"] += [len(texts) + end for end in part["iteration_indptr"][1:]]
        model["tree_info"] += part["tree_info"]
        texts += [
            _compact_json(tree | {"id": len(texts) + i}) for i, tree in enumerate(part["trees"])
        ]
    model["gbtree_model_param"]["num_trees"] = str(len(texts))
    model["trees"] = "TREES"
    text = _compact_json(document).replace('"TREES"', f"[{','.join(texts)}]")
    result = xgboost.Booster(model_file=bytearray(text, "ascii"))
    result.feature_names, result.feature_types = first.feature_names, first.feature_types
    return result


def _tree_booster(document: Document) -> Document:
    booster = document["learner"]["gradient_booster"]
    return booster.get("gbtree", booster)  # Dart wraps its trees.


def _compact_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"))
