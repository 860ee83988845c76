"""Keeping tokens and keys out of the run folder."""

import os
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

_SURELY = re.compile(
    r"api.?key|secret|passw|passphrase|credential|authori[sz]ation|cookie|(hf|auth|access).?token", re.I
)
_PERHAPS = re.compile(
    r"(^|[\W_])(key|token|auth|sig|signature|pass|pwd)s?(_?\d+)?($|\.)", re.I
)  # or `stop_token`, `answer_key`
_KNOWN_SHAPE = re.compile(r"\b(?:hf_|sk-|gh[pousr]_)[\w-]{16,}|\bBearer +[\w.~+/-]{8,}|\b(?:password|pwd)=\S+")
_VARIABLE = re.compile(r"\$\{[A-Z_][A-Z0-9_]*\}")
SHORTEST = 6  # a shorter value would turn up in a message by chance


def _is_secret(name: str, value: str) -> bool:
    if not value or _VARIABLE.search(value):
        return False
    opaque = re.search(r"[\w+/=.-]{20,}", value) or re.fullmatch(r"(?=.*\d)[^.]{8,}", value)
    return bool(_SURELY.search(name) or (_PERHAPS.search(name) and opaque) or _KNOWN_SHAPE.search(value))


def _in_url(value: str) -> list[str]:
    try:
        url = urlsplit(value if re.match(r"\w+://", value) else "")
        found = [url.password or url.username or "", *(v for k, v in parse_qsl(url.query) if _is_secret(k, v))]
    except ValueError:  # no address after all
        return []
    return [secret for secret in found if secret and not _VARIABLE.search(secret)]


def hide_secrets(settings: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    """A config with each secret among its rewards' settings replaced by an environment variable, and those secrets."""
    secrets: list[str] = []

    def hide(name: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: hide(f"{name}.{key}", item) for key, item in value.items()}
        if isinstance(value, list):
            flags = [item if str(item).startswith("--") else "" for item in ["", *value]]  # --api-key VALUE
            return [hide(f"{name}{flag}", item) for flag, item in zip(flags, value, strict=False)]
        found = (_in_url(value) or [value] * _is_secret(name, value)) if isinstance(value, str) else []
        secrets.extend([*found, *(secret.split()[-1] for secret in found if " " in secret.strip())])  # "Bearer …"
        return f"${{GRPO_{re.sub('[^A-Z0-9]+', '_', (name.partition('.')[2] or name).upper())}}}" if found else value

    rewards = [
        {key: hide(key, value) if key in ("settings", "headers", "url") else value for key, value in reward.items()}
        for reward in settings["rewards"]
    ]
    return settings | {"rewards": rewards}, secrets


def environment_secrets(settings: Any) -> Iterator[str]:
    """The values of variables that look secret, or that the settings use."""
    used = {variable[2:-1] for variable in _VARIABLE.findall(repr(settings))}
    return (value for name, value in os.environ.items() if name in used or _is_secret(name, value))


def scrub(text: str, secrets: list[str]) -> str:
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "[hidden]") if len(secret) >= SHORTEST else text
    return _KNOWN_SHAPE.sub("[hidden]", text)
