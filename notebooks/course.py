"""Notebooks of release 0.2 import their helpers from here."""

from lorakit.course import *  # noqa: F403
