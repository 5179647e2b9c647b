"""What every replay part offers, so that any part can wrap any other."""

import abc
import math
from typing import Any

import numpy as np

from onloop.arguments import count
from onloop.replay.layout import Layout

Batch = dict[str, Any]


class Part(abc.ABC):
    """Rows in a ring of slots. Row number `i`, counted from 0, lies in slot `i % capacity`.

    Each part also has an `add`, whose arguments are its own. One thread may sample while others add.
    """

    capacity: int

    @property
    @abc.abstractmethod
    def added(self) -> int:
        """The number of rows ever stored."""

    @property
    @abc.abstractmethod
    def nbytes(self) -> int:
        """The bytes of all arrays, at full capacity. It is 0 before the first row fixes the shapes."""

    @abc.abstractmethod
    def add(self, /, *args: Any, **fields: Any) -> Any:
        """Stores a copy of one step."""

    @abc.abstractmethod
    def check(self, fields: dict[str, Any]) -> Layout:
        """Raises if a row would be refused for its form or values. Returns the layout that it would have."""

    @abc.abstractmethod
    def draw(self, n: int) -> np.ndarray:
        """Returns `n` slots, drawn with replacement as `sample` draws them."""

    @abc.abstractmethod
    def gather(self, slots: np.ndarray) -> Batch:
        """Returns fresh copies of the rows in `slots`, an array of filled slots with one axis or more."""

    @abc.abstractmethod
    def get_state(self) -> dict[str, Any]:
        """Returns all that later calls depend on. Nothing in it changes afterwards."""

    @abc.abstractmethod
    def check_state(self, state: dict[str, Any]) -> None:
        """Raises if `set_state(state)` would not work. Changes nothing."""

    @abc.abstractmethod
    def set_state(self, state: dict[str, Any]) -> None:
        """Continues from what `get_state` returned."""

    @abc.abstractmethod
    def get_settings(self) -> dict[str, Any]:
        """Returns the arguments that this part was made with, with those of the parts inside it."""

    @abc.abstractmethod
    def spawn_seed(self) -> np.random.SeedSequence:
        """Returns a seed for a part around this one, so that one seed is enough for all."""

    def usable(self, slots: np.ndarray) -> np.ndarray | None:
        """Returns which filled slots may be drawn, or None if all may. A no holds until the next row."""
        return None

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def sample(self, n: int | tuple[int, ...]) -> Batch:
        """Returns `n` random rows as a dict of fresh arrays. A tuple `n` is the leading shape."""
        if type(n) is int and n > 0:
            return self.gather(self.draw(n))
        shape = sample_shape(n)
        return self.gather(self.draw(math.prod(shape)).reshape(shape))

    def __getitem__(self, slots: Any) -> Batch:
        """Returns the rows in `slots`: a number, a slice, or a list or array of any shape."""
        slots = self._slots(slots)
        return self.gather(slots) if slots.ndim else _first(self.gather(slots[None]))

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {len(self):,} of {self.capacity:,} rows>"

    def _slots(self, slots: Any) -> np.ndarray:
        length = len(self)
        if not length:
            raise IndexError("The replay is empty.")
        array = np.arange(*slots.indices(length)) if isinstance(slots, slice) else np.asarray(slots)
        if array.size and array.dtype.kind not in "iu":
            raise TypeError(
                f"Slots must be whole numbers, but got {slots!r}. For a field, use replay[:][name]."
            )
        array = array.astype(np.intp, copy=False)
        unsigned = array.ravel().view(
            np.uintp
        )  # Negative slots become the largest, so one search finds both.
        if array.size and unsigned[wrong := unsigned.argmax()] >= length:
            raise IndexError(
                f"Slot {array.flat[wrong]} holds no row: the filled slots are 0 to {length - 1}."
            )
        return array


class Wrapper(Part):
    """A part that keeps its rows in another, `replay`."""

    def __init__(self, replay: Part) -> None:
        if not isinstance(replay, Part):
            raise TypeError(f"replay must be a Replay or another replay part, but got {replay!r}.")
        self.replay: Any = replay
        self.capacity = replay.capacity

    @property
    def added(self) -> int:
        return self.replay.added

    @property
    def nbytes(self) -> int:
        return self.replay.nbytes

    def __getitem__(self, slots: Any) -> Batch:
        return self.replay[slots]

    def check(self, fields: dict[str, Any]) -> Layout:
        return self.replay.check(fields)

    def draw(self, n: int) -> np.ndarray:
        return self.replay.draw(n)

    def gather(self, slots: np.ndarray) -> Batch:
        return self.replay.gather(slots)

    def usable(self, slots: np.ndarray) -> np.ndarray | None:
        return self.replay.usable(slots)

    def spawn_seed(self) -> np.random.SeedSequence:
        return self.replay.spawn_seed()


def sample_shape(n: Any) -> tuple[int, ...]:
    """Returns the leading shape that `sample(n)` asks for."""
    return tuple(count("n", size) for size in (n if isinstance(n, tuple | list) and n else [n]))


def empty_error() -> ValueError:
    return ValueError("Cannot sample from an empty replay. Add a row first, or check len(replay).")


def stream_key(stream: Any) -> int | str:
    if type(stream) is int and stream >= 0:
        return stream
    return str(stream) if isinstance(stream, str) else count("stream", stream, minimum=0)


def require_state(part: Part, state: Any, kind: str, **same: Any) -> None:
    """Raises unless `state` is from a part of this kind whose settings `same` had these values."""
    found = state.get("kind") if isinstance(state, dict) else None
    if found != kind:
        raise ValueError(
            f"A {type(part).__name__} cannot take the state of {found or 'another kind of part'}."
        )
    for name, value in same.items():
        if state[name] != value:
            raise ValueError(
                f"The rows were stored with {name}={state[name]!r}, but this {type(part).__name__} has "
                f"{name}={value!r}. Use the old value, or start a new run."
            )


def _first(nest: Any) -> Any:
    if isinstance(nest, dict):
        return {key: _first(child) for key, child in nest.items()}
    return tuple(_first(child) for child in nest) if isinstance(nest, tuple) else nest[0]
