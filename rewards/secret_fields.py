"""What a reward's secret fields hold: `${NAME}`, or a secret that is written out."""

import re
from collections.abc import Iterator
from typing import Any

Place = tuple[str | int, ...]  # the keys and list positions that lead to a value

VARIABLE = re.compile(r"\$\{([A-Z_][A-Z0-9_]*)\}")
# A word may say what kind of secret follows, as in "Bearer ${KEY}".
_ONLY_VARIABLES = re.compile(rf"(?:[A-Za-z-]+[ =])?(?:{VARIABLE.pattern}[ :]?)+")


def is_written_out(value: Any) -> bool:
    return isinstance(value, str) and bool(value) and not _ONLY_VARIABLES.fullmatch(value)


def url_credentials(url: str) -> list[str]:
    """The password, or else the user, and each value of the query, as nothing says which of those is a key."""
    login = re.match(r"[^/]*//([^/?#]*)@", url)
    user, _, password = (login[1] if login else "").partition(":")
    fields = (field.partition("=") for field in url.partition("?")[2].partition("#")[0].split("&"))
    return list(filter(None, [password or user, *(value if equals else name for name, equals, value in fields)]))


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*place, key))
    else:
        yield place, value


def dotted_keys(place: Place) -> str:
    """Without the list positions, so that one name stands for all of a list's items."""
    return ".".join(key for key in place if isinstance(key, str))


def lies_in(place: Place, field: str) -> bool:
    return f"{dotted_keys(place)}.".startswith(f"{field}.")
