"""Half precision, against NumPy on every bit pattern and against Keras on whole models."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import onloop

pytestmark = pytest.mark.parametrize("half", ["float16", "bfloat16"])


def same_bits(result, expected):
    assert result.dtype == expected.dtype
    numbers = ~np.isnan(expected)
    assert (np.isnan(result) == ~numbers).all()
    assert result[numbers].tobytes() == expected[numbers].tobytes()


@np.errstate(all="ignore")
def test_every_number_is_read_and_every_tie_is_rounded_as_numpy_does(half):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    variable = tf.Variable(every)
    widen = onloop.function(lambda: tf.cast(variable, "float32"))
    same_bits(widen(), every.astype("float32"))

    wide = np.sort(every.astype("float32"))
    ties = np.append(wide[:-1] / 2 + wide[1:] / 2, np.float32([65520, 1e-8, 3.4e38]))
    x = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    x = x[~(abs(x) < 2e-38) | (x == 0)]  # float32's own denormals count as zero
    narrow = onloop.function(lambda x: tf.cast(x, half))
    same_bits(narrow(x), x.astype(half))
    assert widen.engine == narrow.engine == "cpu"


@pytest.mark.parametrize("prefix", ["mixed_", ""])
def test_models_follow_keras(half, prefix):
    def build():
        keras.utils.set_random_seed(0)
        policy = prefix + half
        stack = [
            layers.Conv1D(6, 3, activation="relu", dtype=policy),
            layers.GRU(5, recurrent_initializer="glorot_uniform", dtype=policy),
        ]
        stack += [layers.LayerNormalization(dtype=policy), layers.Dense(3, "softmax", dtype=policy)]
        model = keras.Sequential([keras.Input((7, 2)), *stack])
        model.compile(
            keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1), 128.0) if prefix else "sgd", "mse"
        )
        return model

    learner, reference, rng = onloop.Learner(build()), build(), np.random.default_rng(0)
    x, y = rng.normal(size=(8, 7, 2)), rng.random((8, 3))
    tolerance = 0.01 if half == "float16" else 0.06
    for _ in range(4):
        assert learner.train_on_batch(x, y) == pytest.approx(reference.train_on_batch(x, y), rel=tolerance)
    result, expected = learner.predict(x), reference.predict_on_batch(x)
    assert result.dtype == expected.dtype == half
    np.testing.assert_allclose(result.astype(float), expected.astype(float), atol=tolerance)
    assert "ensor" not in learner.explain().lower(), learner.explain()


def test_dropout_keeps_its_rate_and_overflow_is_refused(half):
    dropout = layers.Dropout(0.25, dtype="mixed_" + half, seed=0)
    drop = onloop.function(lambda x: dropout(x, training=True))
    assert (drop(np.ones(20_000)) == 0).mean() == pytest.approx(0.25, abs=0.02) and drop.engine == "cpu"

    total = tf.Variable(np.ones((), half))
    scale = onloop.function(lambda x: total.assign(tf.cast(tf.cast(total, "float32") * x, half)))
    assert scale(2.0) == 2
    with pytest.raises(FloatingPointError):
        scale(1.7e38)
    assert total.numpy() == 2
