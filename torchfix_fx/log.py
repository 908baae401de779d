"""The package's warnings. They go through logging, so that `-W error` can't turn them into failures."""

import logging

_seen: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _seen:
        _seen.add(message)
        logging.getLogger("torchfix_fx").warning("torchfix-fx: %s", message)
