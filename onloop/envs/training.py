"""`run`: the Gymnasium training loop."""

import array
import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from onloop import loop
from onloop.arguments import count
from onloop.checkpoint import CheckpointManager
from onloop.envs.interfaces import Agent, Environment, check_pair
from onloop.envs.resume import record
from onloop.envs.rollout import Rollout, VectorRollout
from onloop.logs import say

_STEPS_BETWEEN_LOSSES = 250


@dataclasses.dataclass(frozen=True)
class RunResult:
    """One entry in each array per finished episode of the whole run, including those before a restore."""

    returns: np.ndarray
    lengths: np.ndarray
    ends: np.ndarray  # The number of steps that were done when the episode finished.
    steps: int
    timing: loop.Timing


def run(
    agent: Agent,
    env: Environment,
    steps: int | None,
    directory: str | os.PathLike | None = None,
    seed: int | None = None,
    *,
    parts: Mapping[str, Any] | None = None,
    keep: int = 3,
    **options: Any,
) -> RunResult:
    """Trains `agent` until `env.step` has been called `steps` times in all; with None, until stopped.

    With a `directory` the run is logged and saved there, and goes on from there, in mid-episode if need
    be. `seed` seeds the first reset. `parts` are further things to save, by name, and `keep` is the number
    of checkpoints kept. `options` are those of `onloop.steps`, such as `save_every`, `memory_limit`, `hz`
    and `progress`. The environment is left open.
    """
    check_pair(agent, env)
    seed = None if seed is None else count("seed", seed, minimum=0)
    total = None if steps is None or steps == math.inf else count("steps", steps, minimum=0)
    paced = options.get("hz") is not None
    with contextlib.ExitStack() as stack:
        source = env if directory is None else stack.enter_context(record(env, paced))
        episodes = _Episodes(agent, env, source, seed)
        checkpoints = None
        if directory is not None:
            checkpoints = CheckpointManager(directory, keep, agent=agent, env=episodes, **(parts or {}))
            stack.enter_context(checkpoints)
        counter = episodes.counter = loop.steps(total, checkpoints, **options)
        if total is None or counter.start < total:
            if paced and hasattr(agent, "prepare"):
                agent.prepare()
            episodes.resume()
        _play(agent, episodes, counter)
        return episodes.result()


def _play(agent: Any, episodes: "_Episodes", counter: loop.Steps) -> None:
    advance = episodes.rollout.step
    with contextlib.closing(iter(counter)) as numbers:  # type: ignore[type-var]
        for step in numbers:
            advance()
            if not step % _STEPS_BETWEEN_LOSSES and getattr(agent, "loss", None) is not None:
                counter.log(loss=agent.loss)
    if hasattr(agent, "wait"):
        agent.wait()


class _Episodes:
    """The checkpoint's part for the environment: the finished episodes, and the place in the current one."""

    counter: loop.Steps

    def __init__(self, agent: Agent, env: Environment, source: Any, seed: int | None) -> None:
        self._env, self._source, self._seed = env, source, seed
        self._returns, self._lengths, self._ends = array.array("d"), array.array("q"), array.array("q")
        # Restoring touches no environment: a finished run must not move a machine. `resume` does.
        self._to_resume: dict | None = None
        self.rollout = (
            VectorRollout(agent, env, source, seed, self._finish)
            if isinstance(env, VectorEnv)
            else Rollout(agent, source, seed, self._finish)
        )

    def resume(self) -> None:
        if self._to_resume is not None and (reason := self._source.resume(self._to_resume)):
            say(f"starting a new episode: the environment cannot return to the saved one, because {reason}")
            self.rollout.abandon()
        self._to_resume = None

    def result(self) -> RunResult:
        return RunResult(**self._finished(), steps=self.counter.step, timing=self.counter.timing)

    def get_settings(self) -> dict:
        return {"id": getattr(self._env.unwrapped.spec, "id", None), "seed": self._seed}

    def get_state(self) -> dict:
        return {
            **self._finished(),
            "seed": self._seed,
            "structure": self._source.structure(),
            "rollout": self.rollout.get_state(),
            "source": self._to_resume or self._source.get_state(),
        }

    def check_state(self, state: dict) -> None:
        if state["structure"] != self._source.structure():
            raise ValueError(
                f"the run was saved with an environment that had {state['structure']}, but this one has "
                f"{self._source.structure()}; build it as before, or use another directory"
            )

    def set_state(self, state: dict) -> None:
        self._seed, self._to_resume = state["seed"], state["source"]
        self.rollout.set_state(state["rollout"])
        self._returns = array.array("d", state["returns"].tolist())
        self._lengths = array.array("q", state["lengths"].tolist())
        self._ends = array.array("q", state["ends"].tolist())

    def _finished(self) -> dict[str, np.ndarray]:
        columns = {"returns": self._returns, "lengths": self._lengths, "ends": self._ends}
        return {name: np.array(column) for name, column in columns.items()}

    def _finish(self, total: float, length: int) -> None:
        self._returns.append(total)
        self._lengths.append(length)
        self._ends.append(self.counter.step + 1)
        self.counter.log(episode_return=total)
