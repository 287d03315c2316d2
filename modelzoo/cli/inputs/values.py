"""Reading an option's value from JSON or from a table's cell. A ValueError says what it must be."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

Reader = Callable[[Any], Any]

#: pandas writes 16.0 in a column with gaps. 1.000 may be a thousand.
_WHOLE = re.compile(r"(\d+)([.,]0{1,2})?")
_DECIMAL = re.compile(r"-?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?")
_QUOTED_LIST = re.compile(r"""\[\s*(['"].*['"],?\s*)?\]""", re.DOTALL)
_FLAGS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}
_MISSING = ("", "na", "n/a", "#n/a", "nan", "null")


def is_missing(value: Any) -> bool:
    """For a value that cannot be text."""
    return _word(value) in _MISSING


def whole(value: Any) -> int:
    if not (digits := _WHOLE.fullmatch(_word(value))):
        raise ValueError("a whole number, in digits alone")
    return int(digits[1])


def positive(value: Any) -> int:
    if not (count := whole(value)):
        raise ValueError("at least 1")
    return count


def decimal(value: Any) -> float:
    if not _DECIMAL.fullmatch(_word(value)):
        raise ValueError("a number")
    return float(_word(value).replace(",", "."))  # No option runs to thousands.


def flag(value: Any) -> bool:
    if _word(value) not in _FLAGS:
        raise ValueError("true or false")
    return _FLAGS[_word(value)]


def token_ids(value: Any) -> list[int]:
    try:
        return list(map(whole, ids if isinstance(ids := parsed(value), list) else [value]))
    except ValueError:
        raise ValueError("a token id or a JSON list of them") from None


def texts(value: Any) -> list[str]:
    is_list = isinstance(value, list) or _QUOTED_LIST.fullmatch(str(value))
    listed = parsed(value) if is_list else [value]
    if not isinstance(listed, list) or not all(isinstance(text, str) for text in listed):
        raise ValueError("text or a JSON list of texts")
    return listed


def instance(kinds: Any, description: str) -> Reader:
    """Where text is not among the kinds, it is read as JSON."""

    def read(value: Any) -> Any:
        if not isinstance(value, kinds) and not isinstance(value := parsed(value), kinds):
            raise ValueError(description)
        return value

    return read


def parsed(value: Any) -> Any:
    """What the value spells, if it is JSON text, or a list or a dict as pandas writes one in a cell."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(SyntaxError, TypeError, ValueError, RecursionError):
            # NumPy leaves out the commas, and Python would join the texts.
            if repr(literal := ast.literal_eval(value)).replace(" ", "") == value.replace(" ", ""):
                return json.loads(json.dumps(literal))
    return value


def _word(value: Any) -> str:
    return str(value).strip().lower()
