"""The `environment` section: what its processes are given, and which of that the run folder must not hold."""

from typing import Self

from pydantic import Field, model_validator

from rewards.environments.settings import EnvironmentSettings
from rewards.secret_fields import check_secrets


class EnvironmentSection(EnvironmentSettings):
    """The [tools or the environment](environments.md) that the policy takes turns with. Each sample is then an
    episode. A source of the data may have its own, with the same keys."""

    secrets: list[str] = Field(
        [],
        description="The keys of `settings` that are [kept out of the run folder](resume.md#secrets-and-remote-code).",
    )

    @model_validator(mode="after")
    def _check_secrets(self) -> Self:
        check_secrets(self.secrets, self.settings)
        return self

    def secret_fields(self) -> list[str]:
        return [f"settings.{name}" for name in self.secrets]
