"""Buffers, streams and events on a CUDA card or the CPU, and the choice between them."""

import os

from cudatrainer.device.base import Device
from cudatrainer.device.nvidia_driver import driver_version
from cudatrainer.errors import TrainerError


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _has_nvidia_driver() -> bool:
    # A container may see the kernel's driver but lack the library. That is a fault, not a CPU machine.
    return driver_version() is not None or os.path.exists("/dev/nvidiactl")


def open_device(choice: str, threads: int | None = None, local_rank: int = 0) -> tuple[Device, str]:
    """Opens `auto`, `cpu`, `cuda` or `cuda:N`. Also returns the reason for the choice."""
    threads = threads or usable_cores()
    if choice == "cpu" or not _has_nvidia_driver():
        if choice.startswith("cuda"):
            raise TrainerError(f"--device {choice}: no NVIDIA driver is installed (libcuda.so.1 was not found)")
        from cudatrainer.device.cpu import CpuDevice

        return CpuDevice(threads), "as asked" if choice == "cpu" else "auto: no NVIDIA driver was found"

    try:
        from cudatrainer.device.cuda import CudaDevice, device_count

        # A scheduler may show each rank only its own card.
        device = CudaDevice(int(choice.partition(":")[2] or local_rank % max(device_count(), 1)), threads)
    except (ImportError, TrainerError) as error:
        cause = str(error).splitlines()[0]
        if isinstance(error, ImportError):
            cause += "; install the extra that suits the driver, cudatrainer[cu12] or cudatrainer[cu13]"
        raise TrainerError(
            f"--device {choice}: an NVIDIA driver is present but CUDA is unusable: {cause} "
            "(--device cpu trains without it, far more slowly)"
        ) from error
    return device, "auto: an NVIDIA driver was found" if choice == "auto" else "as asked"
