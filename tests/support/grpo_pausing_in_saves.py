"""The `grpo` command, but a save waits half-way for as long as the file `pause-save-STEP` exists."""

import time
from pathlib import Path

from grpo.cli import app
from grpo.runs.checkpoints import Checkpoints

save = Checkpoints.save


def pausing_save(checkpoints, state, write):
    def write_and_wait(folder):
        write(folder)
        while (pause := Path(f"pause-save-{state.step}")).exists():
            Path(f"{pause}-reached").touch()
            time.sleep(0.02)

    save(checkpoints, state, write_and_wait)


if __name__ == "__main__":
    Checkpoints.save = pausing_save
    app()
