"""Memory allocator settings for training on a CPU."""

import ctypes
import platform


def retain_freed_memory() -> None:
    """Configure glibc's malloc to keep freed memory for reuse.

    By default it unmaps each large tensor, and page faults then take up to a quarter of a training step.
    """
    if platform.libc_ver()[0] == "glibc":
        m_trim_threshold, m_mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(m_mmap_max, 0)
        ctypes.CDLL(None).mallopt(m_trim_threshold, 2**31 - 1)
