"""The private names of Keras that the learner needs to behave as `fit` does."""

from __future__ import annotations

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import keras
import tensorflow as tf
from keras.src.losses.loss import squeeze_or_expand_to_same_rank
from keras.src.losses.losses import LossFunctionWrapper
from keras.src.trainers.data_adapters.data_adapter_utils import (
    class_weight_to_sample_weights as class_weight_to_sample_weights,
)

# Losses whose targets are not shaped like the predictions.
_OTHER_TARGETS = ("sparse_categorical_crossentropy", "categorical_generalized_cross_entropy", "ctc", "circle")
_strict = threading.local()
_call, _vectorize = LossFunctionWrapper.call, keras.layers.TextVectorization.call


def is_stock(model: Any, method: str) -> bool:
    """Whether the model has Keras's own version of a method."""
    return getattr(type(model), method) is getattr(keras.Model, method) and method not in vars(model)


def build_for_training(model: Any, data: tuple[Any, ...]) -> None:
    """Builds the loss, metrics and optimizer outside any trace, where Keras's own step will use them.

    That saves tracing twice, and an optimizer that starts from the weights gets their values.
    """
    if is_stock(model, "train_step"):
        with suppress(Exception):  # the step itself will raise it, with a better message
            model._symbolic_build(data_batch=data)


def reporting_variables(model: Any) -> list[Any]:
    """The variables of the metrics, but for those that track the loss."""
    losses = [model._loss_tracker, *(model._compile_loss.metrics if model._compile_loss else [])]
    return [v for metric in model.metrics if all(metric is not m for m in losses) for v in metric.variables]


def epoch_logs(model: Any, logs: Any) -> Any:
    """What `fit` reports for an epoch whose last step returned `logs`."""
    return model._get_metrics_result_or_logs(logs)


def in_reported_order(model: Any, logs: dict[str, Any]) -> Any:
    """What `train_on_batch` returns: a list, or its only item."""
    return model._flatten_metrics_in_order(logs)


@contextmanager
def strict_targets() -> Iterator[None]:
    """On this thread, Keras's own losses refuse targets that they would broadcast."""
    outer, _strict.on = getattr(_strict, "on", False), True
    try:
        yield
    finally:
        _strict.on = outer


def _checked_call(loss: Any, y_true: Any, y_pred: Any) -> Any:
    is_keras = getattr(loss.fn, "__module__", "").startswith("keras.")
    if getattr(_strict, "on", False) and is_keras and loss.fn.__name__ not in _OTHER_TARGETS:
        for target, output in zip(keras.tree.flatten(y_true), keras.tree.flatten(y_pred), strict=False):
            aligned = squeeze_or_expand_to_same_rank(target, output)
            if not aligned[0].shape.is_compatible_with(aligned[1].shape):
                raise ValueError(
                    f"The target has shape {tuple(target.shape)}, "
                    f"but the model's output has shape {tuple(output.shape)}, "
                    f"and {loss.fn.__name__} compares them element by element. Give y the output's shape"
                    + (
                        ", or use the sparse loss for integer labels."
                        if "categorical" in loss.fn.__name__
                        else "."
                    )
                )
    return _call(loss, y_true, y_pred)


@functools.wraps(_vectorize)
def _vectorize_rows(layer: Any, inputs: Any) -> Any:
    """Splitting text loses the number of rows, without which no layer after it could be compiled."""
    outputs = _vectorize(layer, inputs)
    if (
        tf.is_symbolic_tensor(inputs)
        and tf.is_symbolic_tensor(outputs)
        and inputs.shape.rank
        and outputs.shape.rank
    ):
        outputs.set_shape([inputs.shape[0], *outputs.shape[1:]])
    return outputs


LossFunctionWrapper.call = _checked_call
keras.layers.TextVectorization.call = _vectorize_rows
