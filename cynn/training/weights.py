"""Class weights, and the normalisation of a data set's weights."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from cynn.arguments import validate_choice, validate_integer, validate_real
from cynn.training.communicator import Communicator
from cynn.training.data import Array, Dataset, validate_weights
from cynn.training.labels import get_labelled_values


def apply_class_weights(
    data: Dataset, class_weight: object, class_count: int, communicator: Communicator
) -> Dataset:
    """Return `data` with each row's weight multiplied by the weight of its class."""
    if len(data.targets) > 1:
        raise ValueError(f"class_weight requires one target, got {len(data.targets)}")
    all_targets = Dataset([], data.targets, None, np.arange(data.stored_row_count))
    labels = np.concatenate([_get_labels(b.targets[0]) for b in all_targets.iterate_blocks()])
    class_count = max(class_count, 1 + max(communicator.all_gather(int(labels.max()))))
    counts = communicator.all_reduce(np.bincount(labels[data.rows], minlength=class_count))
    weights = _resolve_class_weights(class_weight, counts)[labels]
    return replace(data, weights=weights if data.weights is None else weights * data.weights)


def normalize_weights(data: Dataset, communicator: Communicator) -> Dataset:
    """Return `data` with weights whose mean over all ranks' rows is 1."""
    if data.weights is None:
        return data
    local_totals = np.array([data.weights[data.rows].sum(), len(data.rows)])
    weight_sum, row_count = communicator.all_reduce(local_totals)
    if not weight_sum:
        raise ValueError("the weights of the training rows are all zero")
    return replace(data, weights=data.weights * (row_count / weight_sum))


def _get_labels(y: Array) -> Array:
    columns = y.reshape(len(y), -1)
    is_one_hot = columns.shape[1] > 1
    labels = columns.argmax(1) if is_one_hot else columns[:, 0]
    is_multilabel = is_one_hot and not np.allclose(columns.sum(1), 1, atol=0.01)
    if is_multilabel or y.ndim > 2 or (labels < 0).any() or (labels % 1).any():
        raise ValueError("class_weight requires one integer label or one-hot row per sample")
    return np.asarray(labels, np.intp)


def _resolve_class_weights(class_weight: object, counts: Array) -> Array:
    if isinstance(class_weight, str):
        validate_choice("a class_weight string", class_weight, ["balanced"])
        return np.asarray(1 / np.maximum(counts, 1))
    pairs = get_labelled_values("class_weight", class_weight)
    if pairs is None:
        return validate_weights("class_weight", class_weight, len(counts))
    return _tabulate_weights(pairs, len(counts))


def _tabulate_weights(pairs: Iterable[tuple[Any, Any]], class_count: int) -> Array:
    """Return a weight for each class: 1 unless `pairs` has its label."""
    weights: dict[int, float] = {}
    for label, weight in pairs:
        if isinstance(label, int | float | np.number | np.bool_) and float(label).is_integer():
            label = int(label)
        label = validate_integer("each label of class_weight", label, 0, class_count - 1)
        if label in weights:
            raise ValueError(f"class_weight has the label {label} twice")
        weights[label] = validate_real(f"class_weight[{label}]", np.float64(weight), 0)
    return np.array([weights.get(label, 1.0) for label in range(class_count)])
