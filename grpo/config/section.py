"""The base of every config section."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    # Strict, or `steps: true` would mean one step.
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)
