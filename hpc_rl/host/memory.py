"""Tuning of the garbage collector and of malloc, for processes that hpc-rl starts itself."""

import ctypes
import gc
import platform

# glibc's numbers for its options.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
# A larger block goes back to the system when it is freed. glibc before 2.35 refuses the second.
_LARGEST_KEPT = (32 * 2**20, 128 * 2**20)


def raise_gc_threshold() -> None:
    """At the default of 700, collecting takes a quarter of the import of torch and transformers."""
    gc.set_threshold(50_000)


def keep_freed_memory() -> None:
    """Keep freed blocks, or each step's activations and socket buffers are faulted in again."""
    _mallopt(_TRIM_THRESHOLD, -1)
    for size in _LARGEST_KEPT:
        _mallopt(_MMAP_THRESHOLD, size)


def use_one_malloc_arena() -> None:
    """For threads that take turns: with an arena each, each keeps all that it has ever freed."""
    _mallopt(_ARENA_MAX, 1)


def _mallopt(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
