"""Parse a dict or a file with DeepSpeed's keys into typed, frozen settings."""

from stagewise.config.load import load_settings
from stagewise.config.precision import Precision
from stagewise.config.settings import SCHEDULES, Batch, Choice, Pipeline, Settings

__all__ = ["SCHEDULES", "Batch", "Choice", "Pipeline", "Precision", "Settings", "load_settings"]
