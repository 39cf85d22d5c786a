"""Logging for what would otherwise repeat for every layer."""

import logging
from functools import cache


@cache
def log_once(logger: logging.Logger, level: int, message: str) -> None:
    """Log a message, unless this process has already logged the same one."""
    logger.log(level, message, stacklevel=2)


def warn_once(logger: logging.Logger, message: str) -> None:
    """Log a warning, unless this process has already logged the same one."""
    log_once(logger, logging.WARNING, message)
