"""The errors that callers may want to catch."""


class CheckpointError(ValueError):
    """A checkpoint, config or recipe that cannot be used. Names the cause and what to do."""


class KernelError(RuntimeError):
    """A kernel that cannot be built, loaded or launched."""
