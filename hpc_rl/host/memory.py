"""How memory is managed, in processes that are ours alone."""

import ctypes
import gc
import platform

# glibc's numbers for its options.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
# A block that is larger is handed back when it is freed. glibc before 2.35 refuses the second.
_LARGEST_KEPT = (32 * 2**20, 128 * 2**20)


def raise_gc_threshold() -> None:
    """At the default of 700, it takes a quarter of the time of importing torch and transformers."""
    gc.set_threshold(50_000)


def keep_freed_memory() -> None:
    """Or a step's activations, or a socket's buffers, are handed back and faulted in again."""
    _set(_TRIM_THRESHOLD, -1)
    for size in _LARGEST_KEPT:
        _set(_MMAP_THRESHOLD, size)


def use_one_malloc_arena() -> None:
    """For threads that take turns. Each would otherwise keep all that it has ever freed."""
    _set(_ARENA_MAX, 1)


def _set(option: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(option, value)
