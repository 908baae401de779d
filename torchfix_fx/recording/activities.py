"""What each thread is in the middle of: a trace, a compile, an export or a wait."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

from torchfix_fx.isolation import forks, frames
from torchfix_fx.isolation.cpu_clocks import Clocks
from torchfix_fx.native import thread_id
from torchfix_fx.recording import journal, places
from torchfix_fx.recording.kinds import KINDS, WORK


class Activity:
    def __init__(
        self, kind: str, description: str, place: str | None, subject: object = None, name: str | None = None
    ) -> None:
        """`subject` is what it works on, and `name` what a report calls that."""
        self.kind, self.description, self.place = kind, description, place
        self.subject, self.name, self.test = subject, name, journal.current_test()
        self.thread, self.thread_name, self.began = thread_id(), threading.current_thread().name, time.time()
        self.detail = ""  # Learnt on the way.

    def so_far(self) -> str:
        return f"has been {self.description} for {time.time() - self.began:.1f} s"

    def finding(self, kind: str, message: str) -> journal.Finding:
        """It may be called on any thread."""
        who, seconds = (self.thread_name, self.thread, self.place), time.time() - self.began
        return journal.Finding(kind, message, *who, self.began, seconds, subject=self.name, test=self.test)


class Compile(Activity):
    def __init__(self, code: CodeType, name: str, fullgraph: bool) -> None:
        super().__init__(
            "compile", f"compiling {name}", places.here() or places.definition_of(code), name=name
        )
        self.fullgraph, self.clocks = fullgraph, Clocks()
        _compiled_as[code] = name


class Wait(Activity):
    def __init__(self, holder: int, purpose: str) -> None:
        super().__init__("wait", purpose, places.here())
        self.holder, self.holder_name = holder, frames.name_of(holder)
        self.holder_place = next((each.place for each in of(holder)), None)

    def so_far(self) -> str:
        return f"waits for {self.holder_name}, which is in {self.description}, for {time.time() - self.began:.1f} s"

    def finding(self, kind: str, message: str) -> journal.Finding:
        holder = {"other_thread": self.holder_name, "other_place": self.holder_place}
        return super().finding(kind, message)._replace(other_thread_id=self.holder, **holder)  # type: ignore[arg-type]


_compiled_as = weakref.WeakKeyDictionary[CodeType, str]()
# Each thread writes only its own entry, outermost first.
_open: dict[int, tuple[Activity, ...]] = {}


def of(thread: int) -> tuple[Activity, ...]:
    return _open.get(thread, ())


def own(*kinds: str) -> Activity | None:
    return next((each for each in reversed(of(thread_id())) if each.kind in kinds), None)


def everything() -> list[Activity]:
    return [each for activities in _open.copy().values() for each in activities]


def of_others(*kinds: str) -> list[Activity]:
    return [each for each in everything() if each.kind in kinds and each.thread != thread_id()]


def begin(activity: Activity) -> None:
    _open[activity.thread] = (*of(activity.thread), activity)


def end(activity: Activity) -> None:
    if rest := tuple(each for each in of(activity.thread) if each is not activity):
        _open[activity.thread] = rest
    else:
        _open.pop(activity.thread, None)


@contextmanager
def doing(activity: Activity, is_finding: bool = True) -> Iterator[Activity]:
    try:
        begin(activity)
        yield activity
    finally:
        end(activity)
        if is_finding:
            record(activity)


def record(activity: Activity) -> None:
    seconds = time.time() - activity.began
    message = f"spent {seconds:.2f} s {activity.description}{activity.detail}"
    journal.add(activity.finding(activity.kind, message))


def _in_flight() -> list[journal.Finding]:
    """Each thread's outermost work, and its wait."""
    found = []
    for own_ones in _open.copy().values():
        work = [each for each in own_ones if KINDS[each.kind].group == WORK]
        found += work[:1] + [each for each in own_ones if each.kind == "wait"]
    return [each.finding(each.kind, each.so_far()) for each in found]


def note_overlap(kind: str, message: str, other: Activity, place: str | None = None, **details: Any) -> None:
    """A finding about this thread, while another is in the middle of something."""
    text = f"{message} while {other.thread_name} was {other.description}"
    about_other = {"other_thread": other.thread_name, "other_place": other.place, **details}
    journal.add(journal.finding(kind, text, place or places.here(), **about_other))


def hear(event: str, holder: int = 0, purpose: str = "", gave_up: bool = False, **details: object) -> None:
    """Takes the patches' events."""
    if event == "wait-began":
        begin(Wait(holder, purpose))
    elif event == "wait-ended" and isinstance(wait := own("wait"), Wait):
        _end_wait(wait, gave_up)
    elif event == "compile-shared" and isinstance(code := details["code"], CodeType):
        compiler = frames.name_of(holder)
        name = _compiled_as.get(code) or places.name_of(code)
        message = f"shared {compiler}'s compile of {name}, which stock torch would have repeated"
        place = places.here() or places.definition_of(code)
        journal.add(journal.finding("compile-once", message, place, other_thread=compiler, subject=name))
    elif event == "compiled-inline":
        message = f"compiled {details['name']} in the call, because {details['reason']}"
        journal.add(journal.finding(event, message, places.here(), subject=details["name"]))
    elif event == "compile-discarded":
        journal.add(
            journal.finding(event, f"threw a compile away, because {details['reason']}", places.here())
        )


def _end_wait(wait: Wait, gave_up: bool) -> None:
    end(wait)
    seconds = time.time() - wait.began
    kind, verb = ("wait-gave-up", "gave up after") if gave_up else ("wait", "waited")
    message = f"{verb} {seconds:.2f} s for {wait.holder_name}, which was in {wait.description}"
    journal.add(wait.finding(kind, message))


def _forget_lost_threads() -> None:
    for thread in _open.keys() - {thread_id()}:
        del _open[thread]


journal.in_flight.append(_in_flight)
forks.after_fork.append(_forget_lost_threads)
