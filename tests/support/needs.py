"""Tests that need something outside Python skip without it, except in CI."""

import os

import pytest


def need(condition, reason):
    if condition:
        return
    if os.environ.get("CI"):
        pytest.fail(f"CI must provide this: {reason}")
    pytest.skip(reason)
