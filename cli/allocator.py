"""Host memory that is freed and asked for again in every step."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Let glibc reuse blocks of up to 32 MiB, and keep up to 1 GiB that it would hand back to the system.

    Otherwise most large tensors come as fresh pages, and each page costs a fault at its first use.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)
