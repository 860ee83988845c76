"""The `logging` section of a config."""

from pydantic import Field

from grpo.section import Section


class LoggingSettings(Section):
    """Copies of the metrics in [other tools](runs.md#tensorboard-and-weights--biases). No run stops for one."""

    tensorboard: bool = Field(False, description="Write TensorBoard's event files into the run folder.")
    wandb: bool = Field(False, description="Log to Weights & Biases, with the account and mode of your environment.")
    project: str | None = Field(None, description="W&B's project. By default, `WANDB_PROJECT`, or else `grpo`.")
    group: str | None = Field(None, description="W&B's group. An ablation sets it to its folder's name.")
    name: str | None = Field(None, description="W&B's name for the run. By default, the folder's.")
