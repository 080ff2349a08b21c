"""Runs a program's cases, each in a process forked before CUDA has started."""

import os
import sys
import tempfile
import traceback
from contextlib import contextmanager

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def passes_in_child(function):
    sys.stdout.flush()
    child = os.fork()
    if child == 0:
        try:
            function()
        except BaseException:  # noqa: BLE001 - the child must never return to its caller
            traceback.print_exc()
            os._exit(1)
        sys.stdout.flush()
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


@contextmanager
def saying(text):
    """Expects `text` on standard error, where libraries write it."""
    with tempfile.TemporaryFile("w+") as said:
        own = os.dup(2)
        os.dup2(said.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(own, 2)
            said.seek(0)
            lines = said.read()
    assert text in lines, lines


@contextmanager
def raising(kind, text=""):
    try:
        yield
    except kind as error:
        assert text in str(error), error
    else:
        raise AssertionError(f"{kind.__name__} was not raised")


def main():
    failures = 0
    for name in sys.argv[1:] or CASES:
        passed = passes_in_child(CASES[name])
        print("ok" if passed else "FAILED", name)
        failures += not passed
    sys.exit(failures > 0)
