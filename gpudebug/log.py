"""Logging by submodule."""

import logging


def get_logger(submodule: str) -> logging.Logger:
    return logging.getLogger(f"gpudebug.{submodule}")
