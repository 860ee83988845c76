"""How fast rewards score, and how loading grows with a file: `.venv/bin/python benchmarks/rewards_and_data.py`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

GRPO = str(Path(sys.executable).with_name("grpo"))
SAMPLES = 20_000
ROWS = (10_000, 100_000, 1_000_000)


def measure(*arguments: str) -> tuple[float, float]:
    """The whole command's seconds, and its peak memory in GB."""
    start = time.perf_counter()
    with subprocess.Popen([GRPO, *arguments], stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"grpo {arguments[0]} failed")
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def write(path: Path, count: int, completions: bool) -> str:
    with path.open("w") as file:
        for i in range(count):
            row = {
                "prompt": f"A shelf holds {i} books, and 7 more are added. How many are there?",
                "answer": str(i + 7),
            }
            print(
                json.dumps(row | ({"completion": f"So there are {i + 7 + i % 2}."} if completions else {})), file=file
            )
    return str(path)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        seconds, _ = measure("score", "quickstart", write(Path(folder, "saved.jsonl"), SAMPLES, completions=True))
        print(f"grpo score, math: {SAMPLES / seconds:,.0f} samples a second, start-up included")
        for count in ROWS:
            path = write(Path(folder, "rows.jsonl"), count, completions=False)
            seconds, memory = measure("check", "quickstart", f"data.train={path}")
            print(
                f"grpo check, {count:,} rows ({os.path.getsize(path) / 1e6:.0f} MB): {seconds:.1f} s, {memory:.2f} GB"
            )


if __name__ == "__main__":
    main()
