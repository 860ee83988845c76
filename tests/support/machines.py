"""A machine that seems to have a GPU, to a program that asks nvidia-smi."""

import os


def with_gpu(folder, driver="580.65.06", capability="9.0"):
    """Returns a PATH on which nvidia-smi reports that driver."""
    (script := folder / "nvidia-smi").write_text(f"""#!/bin/sh
case "$1" in
-L) echo "GPU 0: NVIDIA H100 (UUID: GPU-0)" ;;
*=driver_version) echo {driver} ;;
*=compute_cap) echo {capability} ;;
*) echo "NVIDIA H100, 81559 MiB" ;;
esac
""")
    script.chmod(0o755)
    return f"{folder}{os.pathsep}{os.environ['PATH']}"
