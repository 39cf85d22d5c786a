"""Keeps Python's garbage collector from walking the libraries that a forked child inherits."""

import gc


def freeze_imports():
    """Hide all present objects from the collector for good, and turn it on again."""
    gc.freeze()
    gc.unfreeze = lambda: None  # an engine's shutdown would walk all that is imported, twice
    gc.set_threshold(100_000)
    gc.enable()
