"""One model through `Learner` and through its peers: checked against Keras, then timed in turns.

The peers run in two worker processes, one for each Keras backend, and time themselves there. So JAX runs
the very same Keras model, and nothing that onloop does to TensorFlow in this process slows a peer.
"""

import argparse
import contextlib
import functools
import io
import itertools
import logging
import multiprocessing
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any
from unittest import mock

import cloudpickle
import numpy as np

import onloop
from benchmarks import models, timing
from benchmarks.models import Batch, Build
from benchmarks.peers import Peer, Step

CHECKED_CALLS = 3
Peers = Mapping[str, tuple[str, Peer]]  # name: (the Keras backend that it needs, the peer)


@dataclass
class Result:
    times: dict[str, float]  # seconds a call, by contender
    first_call: float  # onloop's, which compiles
    engine: str


def parser(description: str | None, names: Iterable[str]) -> argparse.ArgumentParser:
    """The command line that the model benchmarks share: a model filter and `--no-peers`."""
    names = list(names)

    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(names)}")
        return name

    result = argparse.ArgumentParser(description=description)
    result.add_argument("models", nargs="*", type=known, default=names, help=f"any of {', '.join(names)}")
    result.add_argument("--no-peers", action="store_true", help="time onloop alone")
    return result


def predict(build: Build, batch_size: int, peers: Peers) -> Result:
    model = models.compiled(build)
    batches = [batch[:1] for batch in models.batches(model, batch_size)]
    expected = [np.asarray(model(*batch)) for batch in batches[:CHECKED_CALLS]]
    # Like each peer, it runs the rows as one batch. `predict` would keep to 32 where rows may be coupled.
    return _contest(build, "predict" if batch_size == 1 else "predict_on_batch", batches, expected, peers)


def update(build: Build, batch_size: int, peers: Peers) -> Result:
    """The check is on successive losses, each of which depends on the updates before it."""
    model = models.compiled(build, run_eagerly=True)
    batches = models.batches(model, batch_size)
    expected = [model.train_on_batch(*batch) for batch in batches[:CHECKED_CALLS]]
    return _contest(build, "train_on_batch", batches, expected, peers)


def _contest(build: Build, method: str, batches: list[Batch], expected: list, peers: Peers) -> Result:
    model = models.compiled(build)
    make = functools.partial(models.compiled, build, model.get_weights())
    learner = onloop.Learner(model)
    step = getattr(learner, method)
    start = time.perf_counter()
    first = step(*batches[0])
    first_call = time.perf_counter() - start
    check("onloop", [first, *itertools.starmap(step, batches[1:CHECKED_CALLS])], expected, model)

    calls = {"onloop": _cycling(step, batches)}
    for name, (backend, peer) in peers.items():
        calls[name] = remote(backend, name, peer, make, batches, expected)
    engine = learner.explain().split(": ", 1)[1].split()[0]
    return Result(timing.medians(calls, rounds=11, burst=0.02), first_call, engine)


def check(name: str, results: Sequence[Any], expected: Sequence[Any], model: Any = None) -> None:
    is_coarse = model and any("16" in layer.compute_dtype for layer in model.layers)
    np.testing.assert_allclose(
        results, expected, rtol=2e-3, atol=0.1 if is_coarse else 1e-4, err_msg=f"{name} differs from Keras"
    )


def _cycling(step: Step, batches: list[Batch]) -> Callable[[], object]:
    """A call of `step` on the next batch, with no Python frame of its own to add to the time."""
    return itertools.starmap(step, itertools.cycle(batches)).__next__


def remote(
    backend: str, name: str, peer: Peer, make: Build, batches: list[Batch], expected: list
) -> Callable[[], object]:
    """Set up a peer in its worker, check its first results against `expected`, and return its call."""
    job = functools.partial(_prepare, name, peer, make, batches, expected)
    _worker(backend).submit(_run_pickled, cloudpickle.dumps(job)).result()  # peers may be closures
    return _Remote(_worker(backend), name)


@functools.cache
def _worker(backend: str) -> ProcessPoolExecutor:
    executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with mock.patch.dict(os.environ, KERAS_BACKEND=backend):
        executor.submit(int).result()  # starts the worker, which inherits the variable
    return executor


@dataclass
class _Remote:
    """A peer's prepared call, as `timing.medians` sees it from outside the worker."""

    executor: ProcessPoolExecutor
    name: str

    def __call__(self) -> None:
        self.seconds(1)

    def seconds(self, calls: int) -> float:
        return self.executor.submit(_seconds, self.name, calls).result()


_prepared: dict[str, Callable[[], object]] = {}  # in a worker: each peer's call for the current model


def _run_pickled(job: bytes) -> None:
    cloudpickle.loads(job)()


def _prepare(name: str, peer: Peer, make: Build, batches: list[Batch], expected: list) -> None:
    ways, model = {}, make()
    logging.disable(logging.WARNING)
    with contextlib.redirect_stdout(io.StringIO()):  # the converters narrate
        for index, step in enumerate(peer(make, *batches[0])):
            call = ways[str(index)] = _cycling(step, batches)
            check(name, [call() for _ in expected], expected, model)
    times = timing.medians(ways, rounds=5, burst=0.01) if len(ways) > 1 else {"0": 0.0}
    _prepared[name] = ways[min(times, key=times.__getitem__)]


def _seconds(name: str, calls: int) -> float:
    return timing.seconds(_prepared[name], calls)


def print_summary(ratios: Mapping[str, float], mean: float, least: float) -> None:
    """The geometric mean and the worst of the ratios, each beside its target."""
    if ratios:
        worst = min(ratios, key=ratios.__getitem__)
        print(f"\nGeometric mean: {timing.verdict(timing.geometric_mean(ratios.values()), mean)}")
        further = {build.__name__ for build in models.FURTHER}
        if others := [ratio for case, ratio in ratios.items() if case.split(",")[0] in further]:
            print(f"Of the further models alone: {timing.verdict(timing.geometric_mean(others), mean)}")
        print(f"Worst, {worst}: {timing.verdict(ratios[worst], least)}")
