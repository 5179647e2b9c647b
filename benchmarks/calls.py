"""Every public call and command, on a usual input and on one ten times as large, beside the plain way.

The last column shows a cost that grows faster than its job: it should stay near or below 10.
"""

import collections
import gc
import itertools
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil

import onloop
from benchmarks import timing

Call = Callable[[], object]
Case = tuple[str, str, Call, Call]  # what is timed, the plain way's name, and the two calls


def learning(scale: int, folder: Path) -> Iterator[Case]:
    import keras
    import tensorflow as tf

    from benchmarks import models

    learner, model = onloop.Learner(models.compiled(models.mlp)), models.compiled(models.mlp)
    ((x, y), *_) = models.batches(model, 1000 * scale)
    few, batch = x[:scale], (x[: 32 * scale], y[: 32 * scale])
    yield (
        "predict, 1 row",
        "predict_on_batch",
        lambda: learner.predict(few),
        lambda: model.predict_on_batch(few),
    )
    yield (
        "predict, 1,000 rows",
        "predict_on_batch",
        lambda: learner.predict(x),
        lambda: model.predict_on_batch(x),
    )
    yield (
        "train_on_batch, 32 rows",
        "Keras",
        lambda: learner.train_on_batch(*batch),
        lambda: model.train_on_batch(*batch),
    )
    yield "fit, 1,000 rows", "Keras", lambda: learner.fit(x, y, verbose=0), lambda: model.fit(x, y, verbose=0)
    ours, plain = onloop.function(lambda x: model(x)), tf.function(lambda x: model(x), jit_compile=True)
    yield "function, 1 row", "tf.function", lambda: ours(few), lambda: plain(few).numpy()

    replay, rows = onloop.Replay(10_000 * scale), collections.deque(maxlen=10_000 * scale)
    for a, b in list(zip(x, y, strict=True)) * 10:
        replay.add(x=a, y=b)
        rows.append((a, b))

    def sample(n: int) -> list[np.ndarray]:
        return [np.stack(column) for column in zip(*random.choices(rows, k=n), strict=True)]

    yield (
        "Replay.add, 10,000 rows",
        "a deque of copies",
        lambda: replay.add(x=a, y=b),
        lambda: rows.append((a.copy(), b.copy())),
    )
    yield "Replay.sample, 64 rows", "a deque", lambda: replay.sample(64 * scale), lambda: sample(64 * scale)
    yield (
        "fit from a replay, 4 updates",
        "a deque and Keras",
        lambda: learner.fit(replay, updates=4 * scale),
        lambda: [model.train_on_batch(*sample(32)) for _ in range(4 * scale)],
    )

    manager, step = (
        onloop.CheckpointManager(folder / "saved", learner=learner, replay=replay),
        itertools.count(1),
    )
    arrays = replay[np.arange(len(replay))]
    yield (
        "save, a model and 10,000 rows",
        "model.save, savez",
        lambda: manager.save(next(step)),
        lambda: (model.save(folder / "m.keras"), np.savez(folder / "r.npz", **arrays)),
    )
    yield (
        "restore",
        "load_model, load",
        manager.restore,
        lambda: (keras.saving.load_model(folder / "m.keras"), dict(np.load(folder / "r.npz"))),
    )


def looping(scale: int, folder: Path) -> Iterator[Case]:
    import gymnasium as gym

    n = 100_000 * scale
    yield (
        "steps, 100,000",
        "range",
        lambda: sum(onloop.steps(n, progress=False)),
        lambda: sum(i for i in range(n)),
    )
    env = gym.make("CartPole-v1")
    agent = onloop.agents.DQN(env.observation_space, env.action_space, seed=0)

    def play(steps: float, episodes: float, learn: bool) -> None:
        seen, done, ended = env.reset(seed=0)[0], 0, 0
        while done < steps and ended < episodes:
            action = agent.act(seen, explore=learn)
            following, reward, terminated, truncated, _ = env.step(action)
            if learn:
                agent.observe(seen, action, reward, following, terminated, truncated)
            done, ended = done + 1, ended + (terminated or truncated)
            seen = env.reset()[0] if terminated or truncated else following

    yield (
        "run, 1,000 steps",
        "a loop by hand",
        lambda: onloop.run(agent, env, 1000 * scale, progress=False),
        lambda: play(1000 * scale, np.inf, True),
    )
    yield (
        "evaluate, 5 episodes",
        "a loop by hand",
        lambda: onloop.evaluate(agent, env, 5 * scale, seed=0),
        lambda: play(np.inf, 5 * scale, False),
    )
    yield "memory.report", "psutil's full info", onloop.memory.report, psutil.Process().memory_full_info
    yield "memory.release", "gc.collect", onloop.memory.release, gc.collect


def python(*arguments: object) -> Call:
    return lambda: subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def working(scale: int, folder: Path) -> Iterator[Case]:
    data, isolated, points = np.zeros(125_000 * scale), onloop.isolate(np.negative), range(100 * scale)

    def pooled() -> None:
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            list(fresh.map(np.ones, points))

    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        yield (
            "isolate, 1 MB each way",
            "a process pool",
            lambda: isolated(data),
            lambda: pool.submit(np.negative, data).result(),
        )
    yield (
        "sweep, 100 trials",
        "a process pool",
        lambda: onloop.sweep(lambda n: np.ones(n), {"n": points}, progress=False),
        pooled,
    )
    yield "supervise", "import numpy", lambda: onloop.supervise(np.ones, 1), python("-c", "import numpy")


def commands(scale: int, folder: Path) -> Iterator[Case]:
    bare, keras, number = python("-c", ""), python("-c", "import keras"), itertools.count()
    yield "import onloop", "python", python("-c", "import onloop"), bare
    yield "onloop --help", "python", python("-m", "onloop", "--help"), bare

    def train() -> None:
        python(
            "-m",
            "onloop",
            "train",
            "CartPole-v1",
            "--steps",
            5000 * scale,
            "--dir",
            folder / str(next(number)),
        )()

    yield "onloop train, 5,000 steps", "import keras", train, keras
    yield (
        "onloop eval, 10 episodes",
        "import keras",
        python("-m", "onloop", "eval", folder / "0", "--episodes", 10 * scale),
        keras,
    )
    yield (
        "onloop report, on that run",
        "import matplotlib",
        python("-m", "onloop", "report", folder / "0"),
        python("-c", "import matplotlib.pyplot"),
    )


def main() -> None:
    times: dict[tuple[str, str], list[float]] = collections.defaultdict(list)
    for scale, cases in itertools.product((1, 10), (working, commands, learning, looping)):
        with tempfile.TemporaryDirectory() as folder:
            for name, way, ours, plain in cases(scale, Path(folder)):
                if cases is commands:
                    measured = [timing.seconds(ours), timing.seconds(plain)]
                else:
                    measured = list(timing.medians({"ours": ours, "plain": plain}, rounds=3).values())
                times[name, way] += measured
    rows = [[*names, *(t * 1e3 for t in row), row[2] / row[0]] for names, row in times.items()]
    header = ["", "the plain way", "onloop", "plain", "onloop, 10x", "plain, 10x", "growth"]
    timing.print_table("Milliseconds a call", header, rows)
    for name, target in (("import onloop", 0.3), ("onloop --help", 0.5)):
        print(f"{name}: {timing.verdict(times[name, 'python'][0], target, ' s', at_most=True)}")


if __name__ == "__main__":
    main()
