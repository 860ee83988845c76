"""One run of TRL's SFTTrainer, logged as ours is: `python -m benchmarks.speed.trl_sft_run JOB FOLDER STEPS MICRO`."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import SFTConfig, SFTTrainer


class Recorder(TrainerCallback):
    def __init__(self, metrics: Path) -> None:
        self.metrics = metrics

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self.start = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds = time.perf_counter() - self.start

    def on_log(self, *_: Any, logs: dict[str, Any], **__: Any) -> None:
        if "loss" in logs:
            with self.metrics.open("a") as file:
                print(json.dumps({"loss": float(logs["loss"]), "time/step": self.seconds}), file=file)


def main() -> None:
    job, folder = json.loads(Path(sys.argv[1]).read_bytes()), Path(sys.argv[2])
    steps, micro_batch = map(int, sys.argv[3:5])
    folder.mkdir()
    config = SFTConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        use_cpu=True,
        gradient_checkpointing=False,
        optim="adamw_torch_fused",
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=job["batch"] // micro_batch,
        train_sampling_strategy="sequential",
        completion_only_loss=True,
        max_steps=steps,
        learning_rate=job["rate"],
        lr_scheduler_type="constant",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    rows, recorder = Dataset.from_list(job["examples"]), Recorder(folder / "metrics.jsonl")
    SFTTrainer(job["model"], config, train_dataset=rows, callbacks=[recorder]).train()


if __name__ == "__main__":
    main()
