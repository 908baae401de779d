"""Tells whether Python's global lock is in force. On a free-threaded build, an import can turn it back on."""

import sys


def is_on() -> bool:
    return sys.version_info < (3, 13) or sys._is_gil_enabled()
