"""What DQN and SAC share: taking in steps, deciding when to update, and saving."""

import abc
import math
import threading
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from gymnasium import Space

from onloop.agents.experience import build_replay
from onloop.arguments import count, flag, fraction, positive
from onloop.background import Background
from onloop.envs.spaces import blank, reader
from onloop.tracing.state import KerasState

_NOTHING = (object(), None, False)


class Fixed:
    """An attribute that is set once. The compiled steps would not notice a later value."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, agent: Any, value: Any) -> None:
        if self._name in vars(agent):
            raise AttributeError(f"an agent's {self._name} cannot be replaced; build a new agent with it")
        vars(agent)[self._name] = value


class OffPolicyAgent(abc.ABC):
    """An agent that learns from a replay.

    Attributes:
        replay: the rows, with the fields observation, action, reward, next_observation and discount.
        steps, updates: how many of each there have been.
        loss: of the latest update, or None before the first.
    """

    observation_space: Any = Fixed()
    action_space: Any = Fixed()
    optimizer: Any = Fixed()
    replay: Any = Fixed()
    background: Any = Fixed()
    # Set by the subclass: its two compiled steps, the reader of its actions, the Keras objects that
    # acting needs, and those that only training needs.
    _act: Any
    _learn: Any
    _read_action: Callable[[Any], Any]
    _networks: KerasState
    _training: KerasState

    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        seed: int | None,
        *,
        discount: float,
        n_step: int,
        capacity: int | None,
        prioritized: bool,
        batch_size: int,
        warmup: int,
        update_every: int,
        updates_per_step: int,
        background: bool,
    ) -> None:
        self._read = reader(observation_space)
        self.observation_space, self.action_space = observation_space, action_space
        self.background = flag("background", background)
        self.steps = self.updates = 0
        self.loss: float | None = None
        self._batch_size, self._warmup = count("batch_size", batch_size), count("warmup", warmup, minimum=0)
        self._every = count("update_every", update_every)
        self._repeats = count("updates_per_step", updates_per_step)
        self._prioritized = flag("prioritized", prioritized)
        seed = None if seed is None else count("seed", seed, minimum=0)
        self._seeds = np.random.SeedSequence(seed)
        rows = (count("n_step", n_step), fraction("discount", discount), prioritized, self._spawn())
        capacity = None if capacity is None else count("capacity", capacity)
        self.replay = build_replay(observation_space, action_space, capacity, *rows)
        self._settings: dict[str, Any] = {
            "seed": seed,
            "batch_size": self._batch_size,
            "warmup": self._warmup,
            "update_every": self._every,
            "updates_per_step": self._repeats,
        }
        self._thread = Background("onloop-updates") if background else None
        self._between_updates = threading.Lock()
        # The object last passed to `act`, a copy of what it held then, and whether it came twice in a row.
        self._acted_on: tuple[Any, Any, bool] = _NOTHING

    @abc.abstractmethod
    def act(self, observation: Any, explore: bool = True) -> Any:
        """The action for one observation, with no batch axis. With `explore=False` no state changes."""

    def observe(
        self,
        observation: Any,
        action: Any,
        reward: float,
        next_observation: Any,
        terminated: bool,
        truncated: bool,
        stream: int = 0,
    ) -> None:
        """Stores one step, and updates if an update is due. A step that is refused changes nothing.

        The value of `next_observation` counts unless the episode `terminated`. Steps from several
        environments need a `stream` number for each.
        """
        # An environment that reuses its array has overwritten `observation` since `act` saw it. But
        # an array that came to `act` twice may be the caller's own buffer, which is right as it is now.
        given, before, twice = self._acted_on
        if given is not observation or (twice and observation is not next_observation):
            before = self._read(observation)
        if type(reward) is not float or reward - reward:
            reward = _finite_reward(reward)
        after, action = self._read(next_observation), self._read_action(action)
        self.replay.add(before, action, reward, after, terminated, truncated, stream)
        self._acted_on = _NOTHING
        self.steps = steps = self.steps + 1
        if steps >= self._warmup and not steps % self._every and len(self.replay):
            if self._thread is None:
                self._update_repeatedly()
            else:
                self._thread.submit(self._update_in_background)

    def update(self) -> float:
        """Makes one update from a batch out of the replay, and returns its loss. `observe` calls this."""
        batch = self.replay.sample(self._batch_size)
        loss, errors = self._learn(*self._learning_arguments(batch))
        if self._prioritized:
            self.replay.update(batch["slot"], errors)
        self.updates += 1
        self.loss = float(loss)
        return self.loss

    def prepare(self) -> None:
        """Compiles acting and updating now, so that no step has to wait for it. Changes no state."""
        rows, ones = self._batch_size, np.ones(self._batch_size, np.float32)
        observations = blank(self.observation_space, rows)
        batch = {"observation": observations, "next_observation": observations, "reward": ones}
        batch |= {"action": blank(self.action_space, rows), "discount": ones, "sample_weight": ones}
        generators = self._get_generators()
        self._learn.prepare(*self._learning_arguments(batch))
        self._set_generators(generators)
        observation = blank(self.observation_space)
        self._act.prepare(*self._acting_arguments(observation))
        # A replay generates code for its first row. Another like it then finds that ready.
        spare = build_replay(
            self.observation_space, self.action_space, 1, 1, 1.0, False, np.random.SeedSequence(0)
        )
        spare.add(observation, blank(self.action_space), 0.0, observation, False, False)
        if self._thread is not None and not self._thread.busy:
            self._thread.submit(lambda: None)  # Starts the thread.

    def wait(self) -> None:
        """Returns when the updates in the background are done, or raises their error."""
        if self._thread is not None:
            self._thread.wait()

    def explain(self) -> str:
        """Says which engine acts and which updates, and why."""
        self.prepare()
        return f"act: {self._act.explain()}\nupdate: {self._learn.explain()}"

    def engines(self) -> tuple[str, str]:
        """The names of the engine that acts and of the one that updates."""
        self.prepare()
        return self._act.engine, self._learn.engine

    def get_settings(self) -> dict:
        return self._settings | {name: part.get_settings() for name, part in self._parts().items()}

    def get_state(self) -> dict:
        with self._between_updates:
            return {
                "kind": self._kind(),
                "seed": self._settings["seed"],
                "steps": self.steps,
                "updates": self.updates,
                "loss": self.loss,
                "generators": self._get_generators(),
                **{name: part.get_state() for name, part in self._parts().items()},
            }

    def check_state(self, state: dict) -> None:
        if state.get("kind") != self._kind():
            raise ValueError(f"the saved agent is {state.get('kind')}, but this one is {self._kind()}")
        for name, part in self._parts().items():
            part.check_state(state[name])

    def set_state(self, state: dict) -> None:
        self.check_state(state)
        self.wait()
        for name, part in self._parts().items():
            part.set_state(state[name])
        self._set_generators(state["generators"])
        self._settings["seed"], self.loss = state["seed"], state["loss"]
        self.steps, self.updates = state["steps"], state["updates"]

    def set_networks(self, state: dict) -> None:
        """Takes from a saved state only what acting needs, and leaves its replay on the disk."""
        self._networks.check_state(state["networks"])
        self._networks.set_state(state["networks"])

    def _parts(self) -> dict[str, Any]:
        return {"networks": self._networks, "training": self._training, "replay": self.replay}

    @abc.abstractmethod
    def _get_generators(self) -> Any: ...

    @abc.abstractmethod
    def _set_generators(self, state: Any) -> None: ...

    def _acting_arguments(self, observation: Any) -> tuple:
        return (observation,)

    def _learning_arguments(self, batch: dict) -> tuple:
        rows = batch["observation"], batch["action"], batch["reward"], batch["next_observation"]
        return *rows, batch["discount"], batch["sample_weight"] if self._prioritized else 1.0

    def _update_repeatedly(self) -> None:
        for _ in range(self._repeats):
            self.update()

    def _update_in_background(self) -> None:
        with self._between_updates:
            self._update_repeatedly()

    def _kind(self) -> str:
        return next(base.__name__ for base in type(self).__mro__ if OffPolicyAgent in base.__bases__)

    def _spawn(self) -> np.random.SeedSequence:
        return self._seeds.spawn(1)[0]


def choose_optimizer(optimizer: Any, learning_rate: Any, default_rate: float) -> keras.Optimizer:
    """The user's optimizer, or else Adam at the user's rate or schedule, or else at `default_rate`."""
    if optimizer is not None:
        if learning_rate is not None:
            raise ValueError("give either optimizer or learning_rate; an optimizer has its own rate")
        return keras.optimizers.get(optimizer)
    if isinstance(learning_rate, keras.optimizers.schedules.LearningRateSchedule):
        return keras.optimizers.Adam(learning_rate)
    return keras.optimizers.Adam(
        default_rate if learning_rate is None else positive("learning_rate", learning_rate)
    )


def _finite_reward(reward: Any) -> float:
    try:
        number = float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise TypeError(f"reward must be one number; got {reward!r}") from None
    if not math.isfinite(number):
        raise ValueError(f"reward must be finite; got {number}")
    return number
