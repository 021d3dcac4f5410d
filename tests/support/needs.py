"""What a test does when the machine lacks something."""

import os

import pytest

from upswell.sandbox.support import SandboxError


def lack(message):
    """With CI set, nothing may be left untested."""
    if os.environ.get("CI"):
        pytest.fail(message, pytrace=False)
    pytest.skip(message, allow_module_level=True)


def need(requirement, *arguments):
    try:
        return requirement(*arguments)
    except SandboxError as error:
        message = str(error)
    return lack(message)
