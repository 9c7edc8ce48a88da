"""Buffers, streams and events on a CUDA card or the CPU, and the choice between them."""

from cudatrainer.device.base import Device
from cudatrainer.errors import TrainerError
from cudatrainer.support.platforms import NO_DRIVER, allowed_cores, has_nvidia_driver


def usable_cores() -> int:
    return len(allowed_cores())


def open_device(choice: str, threads: int | None = None, local_rank: int = 0) -> tuple[Device, str]:
    """Opens `auto`, `cpu`, `cuda` or `cuda:N`. Also returns the reason for the choice."""
    threads = threads or usable_cores()
    if choice == "cpu" or not has_nvidia_driver():
        if choice.startswith("cuda"):
            raise TrainerError(f"--device {choice}: {NO_DRIVER}")
        from cudatrainer.device.cpu import CpuDevice

        return CpuDevice(threads), "as asked" if choice == "cpu" else "auto: no NVIDIA driver was found"

    try:
        from cudatrainer.device.cuda import CudaDevice, device_count

        # A scheduler may show each rank only its own card.
        device = CudaDevice(int(choice.partition(":")[2] or local_rank % max(device_count(), 1)), threads)
    except (ImportError, RuntimeError, TrainerError) as error:  # NVIDIA's loader raises the second for a lost library
        cause = str(error).splitlines()[0]
        if not isinstance(error, TrainerError):
            cause += "; install the extra that suits the driver, cudatrainer[cu12] or cudatrainer[cu13]"
        raise TrainerError(
            f"--device {choice}: an NVIDIA driver is present but CUDA is unusable: {cause} "
            "(--device cpu trains without it, far more slowly)"
        ) from error
    return device, "auto: an NVIDIA driver was found" if choice == "auto" else "as asked"
