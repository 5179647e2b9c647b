"""Checks of users' arguments, shared so that every call takes and refuses the same things."""

import math
import numbers
import re
from typing import Any

_SIZE = re.compile(r"(\d[\d_]*\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i?))?(b?)")
_PREFIXES = "kmgt"


def count(name: str, value: Any, minimum: int = 1) -> int:
    """Returns `value` as an int of at least `minimum`. A whole float such as 1e6 is a count too."""
    if type(value) is int and value >= minimum:
        return value
    number = _number(name, value, "a whole number")
    if not math.isfinite(number) or number != int(number):
        raise ValueError(f"{name} must be a whole number, but got {value!r}.")
    if number < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but got {value!r}.")
    return int(number)


def positive(name: str, value: Any) -> float:
    """Returns `value` as a finite float above zero."""
    number = _number(name, value, "a number")
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be a finite number above 0, but got {value!r}.")
    return float(number)


def fraction(name: str, value: Any) -> float:
    """Returns `value` as a float from 0 to 1."""
    number = _number(name, value, "a number from 0 to 1")
    if not 0 <= number <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, but got {value!r}.")
    return float(number)


def size(name: str, value: Any) -> int:
    """Returns a number of bytes, from a number or from text.

    "2GB" is 2 * 1000**3. "2GiB" is 2 * 1024**3, and so is "2g", as in Docker and SLURM.
    """
    if not isinstance(value, str):
        return count(name, int(positive(name, value)))
    match = _SIZE.fullmatch(value.strip().lower())
    if match is None:
        raise ValueError(f"{name} must be a size such as '2GB', '1.5 GiB' or '500m', but got {value!r}.")
    digits, prefix, binary, byte = match.groups()
    base = 1000 if byte and not binary else 1024
    scale = base ** (_PREFIXES.index(prefix) + 1) if prefix else 1
    return size(name, float(digits) * scale)


def flag(name: str, value: Any) -> bool:
    """Returns `value` as a bool. Text such as "no" is refused."""
    if value not in (True, False):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def require_callable(name: str, fn: object) -> None:
    """Raises unless `fn`, which was passed to the function `name`, can be called."""
    if not callable(fn):
        raise TypeError(f"{name} needs a function, but got {fn!r}. Write {name}(fn), without calling fn.")


def format_size(nbytes: float) -> str:
    """Returns a number of bytes as text in decimal units, such as "1.50 GB"."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        scaled = nbytes / scale
        if abs(scaled) >= 0.9995:
            decimals = 2 if abs(scaled) < 9.995 else 1 if abs(scaled) < 99.95 else 0
            return f"{scaled:.{decimals}f} {unit}"
    return f"{nbytes:.0f} B"


def _number(name: str, value: Any, expected: str) -> Any:
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be {expected}, but got {value!r} ({type(value).__name__}).")
    return value
