"""Each peer's ways to run a Keras model, NumPy in and NumPy out.

A peer takes a function that makes the compiled model, and an example batch. It yields one step for each way
worth trying, and the benchmark keeps the fastest. A prediction step is `step(x)`; an update step is
`step(x, y)` and returns the loss. Each peer imports its own framework, as it runs in a process of its own.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from benchmarks.models import Build, Input

Step = Callable[..., Any]
Peer = Callable[..., Iterable[Step]]
THREADS = (1, 2)


def litert(make: Build, x: Input) -> Iterator[Step]:
    """LiteRT with frozen weights, so that XNNPACK packs them ahead of time."""
    import tensorflow as tf
    from ai_edge_litert.interpreter import Interpreter
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    *_, model = _rolled_and_unrolled(make)  # LiteRT fails on the loop of an LSTM that returns sequences
    frozen = convert_variables_to_constants_v2(_traced(model, x))
    content = tf.lite.TFLiteConverter.from_concrete_functions([frozen]).convert()
    for threads in THREADS:
        yield _litert_step(Interpreter(model_content=content, num_threads=threads))


def _litert_step(interpreter: Any) -> Step:
    interpreter.allocate_tensors()
    sources = [details["index"] for details in interpreter.get_input_details()]
    source = sources[0]
    result = interpreter.get_output_details()[0]["index"]
    # The native object itself, which spares LiteRT the checks of its own Python wrapper.
    native = interpreter._interpreter
    put, invoke, get = native.SetTensor, native.Invoke, native.GetTensor

    def step(x: np.ndarray) -> np.ndarray:
        put(source, x)
        invoke()
        return get(result)

    def step_on_several(xs: list[np.ndarray]) -> np.ndarray:
        for index, x in zip(sources, xs):  # noqa: B905 (the keyword would cost the peer time)
            put(index, x)
        invoke()
        return get(result)

    chosen = step if len(sources) == 1 else step_on_several
    chosen.interpreter = interpreter  # it owns the model's bytes, which the native object only points to
    return chosen


def onnx_runtime(make: Build, x: Input) -> Iterator[Step]:
    """ONNX Runtime with frozen weights, called plainly and through buffers bound in advance."""
    import onnxruntime
    import tensorflow as tf
    import tf2onnx

    for model in _rolled_and_unrolled(make):
        function = tf.function(lambda x, model=model: model(x), autograph=False)
        proto, _ = tf2onnx.convert.from_function(function, _specs(x), opset=18)
        for threads in THREADS:
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = threads
            options.log_severity_level = 3
            # Otherwise its idle thread spins on into the next contender's turn.
            options.add_session_config_entry("session.force_spinning_stop", "1")
            session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
            yield from _onnx_steps(session, x)


def _onnx_steps(session: Any, example: Input) -> Iterator[Step]:
    names = [session.get_outputs()[0].name]
    inputs = [source.name for source in session.get_inputs()]
    if isinstance(example, list):
        yield lambda xs: session.run(names, dict(zip(inputs, xs)))[0]  # noqa: B905
        return
    name = inputs[0]
    yield lambda x: session.run(names, {name: x})[0]

    source, result = example.copy(), session.run(names, {name: example})[0]
    binding = session.io_binding()
    binding.bind_input(name, "cpu", 0, source.dtype, source.shape, source.ctypes.data)
    binding.bind_output(names[0], "cpu", 0, result.dtype, result.shape, result.ctypes.data)

    def bound(x: np.ndarray) -> np.ndarray:
        source[...] = x
        session.run_with_iobinding(binding)
        return result.copy()

    yield bound


def _rolled_and_unrolled(make: Build) -> Iterator[keras.Model]:
    """The model, and again with its recurrent layers unrolled, which the frozen formats often prefer."""
    yield make()
    model = make()
    recurrent = [layer for layer in model._flatten_layers() if isinstance(layer, keras.layers.RNN)]
    for layer in recurrent:
        layer.unroll = True
    if recurrent:
        yield model


def _traced(function: Step, *examples: Input, xla: bool = False) -> Any:
    """A concrete function, which skips `tf.function`'s lookup of the trace on each call."""
    import tensorflow as tf

    traced = tf.function(lambda *arrays: function(*arrays), jit_compile=xla, autograph=False)
    return traced.get_concrete_function(*_specs(*examples))


def _specs(*examples: Input) -> list:
    import tensorflow as tf

    return keras.tree.map_structure(lambda array: tf.TensorSpec(array.shape, array.dtype), list(examples))


def tensorflow_predict(make: Build, x: Input, xla: bool) -> Iterator[Step]:
    traced = _traced(make(), x, xla=xla)
    yield lambda x: traced(x).numpy()


def tensorflow_update(make: Build, x: Input, y: np.ndarray, xla: bool) -> Iterator[Step]:
    """The bare gradient step, without the metrics that Keras's `train_step` also keeps."""
    import tensorflow as tf

    model = make()
    model.optimizer.build(model.trainable_variables)

    def update(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = keras.ops.mean(keras.ops.square(model(x, training=True) - y))
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        return loss

    traced = _traced(update, x, y, xla=xla)
    yield lambda x, y: traced(x, y).numpy()


def jax_predict(make: Build, x: Input) -> Iterator[Step]:
    """`jax.jit` with the weights as arguments, and with them baked in as constants."""
    jax = _synchronous_jax()
    model = make()
    weights, others = _values(model.trainable_variables), _values(model.non_trainable_variables)

    def predict(weights: list, others: list, x: Any) -> Any:
        return model.stateless_call(weights, others, x)[0]

    live, frozen = jax.jit(predict), jax.jit(lambda x: predict(weights, others, x))
    yield lambda x: np.asarray(live(weights, others, x))
    yield lambda x: np.asarray(frozen(x))


def jax_update(make: Build, x: Input, y: np.ndarray) -> Iterator[Step]:
    """`jax.jit` of the bare gradient step, with its state donated so that it updates in place."""
    jax = _synchronous_jax()
    model = make()
    model.optimizer.build(model.trainable_variables)
    groups = model.trainable_variables, model.non_trainable_variables, model.optimizer.variables
    state = tuple(_values(group) for group in groups)

    def loss_of(weights: list, others: list, x: Any, y: Any) -> tuple:
        prediction, others = model.stateless_call(weights, others, x, training=True)
        return ((prediction - y) ** 2).mean(), others

    def update(state: tuple, x: Any, y: Any) -> tuple:
        weights, others, moments = state
        (loss, others), gradients = jax.value_and_grad(loss_of, has_aux=True)(weights, others, x, y)
        weights, moments = model.optimizer.stateless_apply(moments, gradients, weights)
        return (weights, others, moments), loss

    jitted = jax.jit(update, donate_argnums=0)

    def step(x: Input, y: np.ndarray) -> np.ndarray:
        nonlocal state
        state, loss = jitted(state, x, y)
        return np.asarray(loss)

    yield step


def _synchronous_jax() -> Any:
    import jax

    # Handing a small program to another thread costs more than running it.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    return jax


def _values(variables: list) -> list:
    return [variable.value for variable in variables]
