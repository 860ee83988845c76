"""The config: its schema, reading it from YAML and overrides, and explaining what is wrong with it.

`schema.Config` joins the sections, and `loading.load_config` makes one. Nothing here imports torch, Ray or
transformers, so that a wrong config is refused at once.
"""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """The base of every section. The docstring under a field describes it in docs/config.md and in error messages."""

    # Validation is strict, or `steps: true` would mean one step.
    model_config = ConfigDict(
        extra="forbid", strict=True, frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )
