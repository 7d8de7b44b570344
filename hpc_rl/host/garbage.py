"""Python's garbage collector, in processes that are ours alone."""

import gc


def collect_rarely() -> None:
    """At the default of 700, it takes a quarter of the time of importing torch and transformers."""
    gc.set_threshold(50_000)
