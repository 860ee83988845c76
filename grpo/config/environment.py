"""The `environment` section: what its processes are given, and which of that the run folder must not hold."""

from typing import Self

from pydantic import Field, model_validator

from rewards.environments.settings import EnvironmentSettings
from rewards.settings import leaves, lies_in


class EnvironmentSection(EnvironmentSettings):
    """The [tools or the environment](environments.md) that the policy takes turns with. Each sample is then an
    episode. A source of the data may have its own, with the same keys."""

    secrets: list[str] = Field(
        [],
        description="The keys of `settings` that are [kept out of the run folder](resume.md#secrets-and-remote-code).",
    )

    @model_validator(mode="after")
    def _check_secrets(self) -> Self:
        for name in self.secrets:
            values = [value for place, value in leaves(self.settings) if lies_in(place, name)]
            if not values and name not in self.settings:
                raise ValueError(f"secrets names {name!r}, and `settings` has: {', '.join(self.settings) or 'no keys'}")
            if not all(value is None or isinstance(value, str) for value in values):
                raise ValueError(f"secrets names {name!r}, which must hold only texts. Put its value in quotes")
        return self

    def secret_fields(self) -> list[str]:
        return [f"settings.{name}" for name in self.secrets]
