"""Serving a training run that never stops, and joining one."""

from p2psync._training.sync import TrainingSync

__all__ = ["TrainingSync"]
