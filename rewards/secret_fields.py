"""Finding the values in a reward's or an environment's settings that are secret."""

import re
from collections.abc import Iterator
from typing import Any

from pydantic import JsonValue

from rewards.records import VARIABLE

Place = tuple[str | int, ...]  # the keys and list positions that lead to a value
# A word may say what kind of secret follows, as in "Bearer ${KEY}".
_ONLY_VARIABLES = re.compile(rf"(?:[A-Za-z-]+[ =])?(?:{VARIABLE.pattern}[ :]?)+")
_CREDENTIAL = re.compile(
    r"SECRET|PASSW|PASSPHRASE|CREDENTIAL|(API|ACCESS|PRIVATE)_?KEY|AUTHORI[SZ]ATION|COOKIE"
    r"|(HF|AUTH|ACCESS|API)_?TOKEN(?!I[SZ])|(TOKEN|(^|_)(KEYS?|AUTH|PASS|SIG|SIGNATURE)|_PWD)(_?\d+)?$",
    re.IGNORECASE,
)
# In this field a token is also a piece of text, a key the name of a column, and a secret what a game hides. So a name
# of these shapes leaves a value visible if that is of the shape beside it.
_OF_THE_TASK = {
    r"(?!.*(api|access|auth|bearer|hf|session|secret)_?token).+_token": r".{0,7}|[<\[].*[>\]]|.*\s.*",
    r"(?!.*(api|access|private|secret)_?key).+_(keys?|signature)": r"[a-z]{1,12}([_.][a-z]{1,12}){0,3}|.{0,7}|.*\(.*",
    r"secret_(?!key|token|pass|access)[a-z]+": r"[A-Za-z]{1,12}|\d+",
}
SHORTEST = 6  # a shorter value would turn up in a message by chance


def names_a_credential(name: str) -> bool:
    """The one rule for environment variables and settings, such as HF_TOKEN, x-api-key or privateKey."""
    return bool(_CREDENTIAL.search(_words(name)))


def is_credential(place: Place, value: Any) -> bool:
    """Whether a free-form setting is secret without being declared: by its name, or as a header or a URL holds one."""
    text, names = str(value), [_words(key) for key in place if isinstance(key, str)]
    for name in (name for name in names if names_a_credential(name) or name == "pwd"):  # as a variable, it is a folder
        if not any(re.fullmatch(shape, name) and re.fullmatch(plain, text) for shape, plain in _OF_THE_TASK.items()):
            return True
    found = re.findall(r"^Bearer (\S+)$", text)
    if re.fullmatch(r"[\w+]+://\S+", text):
        found += re.findall(r"^[^/]*//(?:[^/?#:]*:|(?=[^/?#:]{16,}@))([^/?#]*)@", text)  # a password, or a lone token
        found += [given for name, given in re.findall(r"[?&]([^=&#]+)=([^&#]*)", text) if names_a_credential(name)]
    return any(map(is_written_out, found))


def _words(name: str) -> str:
    return re.sub(r"[-. ]|(?<=[a-z])(?=[A-Z])", "_", name).lower()


def is_written_out(value: Any) -> bool:
    """Whether a secret field holds the secret itself, and not only references such as ${NAME}."""
    if type(value) is int:  # YAML reads a password of digits as a number
        return len(str(value)) >= SHORTEST
    return isinstance(value, str) and bool(value) and not _ONLY_VARIABLES.fullmatch(value)


def url_credentials(url: str) -> list[str]:
    """The password, or else the user, and each value of the query, as nothing says which of those is a key."""
    login = re.match(r"[^/]*//([^/?#]*)@", url)
    user, _, password = (login[1] if login else "").partition(":")
    fields = (field.partition("=") for field in url.partition("?")[2].partition("#")[0].split("&"))
    return list(filter(None, [password or user, *(value if equals else name for name, equals, value in fields)]))


def leaves(value: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Each plain value in nested mappings and lists, with its place."""
    if isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, (*place, key))
    else:
        yield place, value


def dotted_keys(place: Place) -> str:
    """Joins the keys and leaves out the list positions, so that one name stands for all of a list's items."""
    return ".".join(key for key in place if isinstance(key, str))


def lies_in(place: Place, field: str) -> bool:
    return f"{dotted_keys(place)}.".startswith(f"{field}.")


def check_secrets(secrets: list[str], settings: dict[str, JsonValue]) -> None:
    for name in secrets:
        values = [value for place, value in leaves(settings) if lies_in(place, name)]
        if not values and name not in settings:
            raise ValueError(f"secrets names {name!r}, and `settings` has: {', '.join(settings) or 'no keys'}")
        if not all(value is None or isinstance(value, str) for value in values):
            raise ValueError(f"secrets names {name!r}, which must hold only texts. Put its value in quotes")
