"""Skips a test for want of rights or of an engine, except in CI, where that is a failure."""

import os

import pytest


def need(present, reason):
    if not present:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
