"""The functions that the tests' Python workers offer. The conformance suite requires the same of every worker."""

import os
import time


def add(*numbers):
    return sum(numbers)


def echo(value):
    return value


def fail(message):
    raise ValueError(message)


def sleep(seconds):
    time.sleep(seconds)


def crash():
    os.abort()


def language():
    return "python"
