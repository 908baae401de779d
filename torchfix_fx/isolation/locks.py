"""The one way in which this package makes a thread wait for another.

Guarantees: waiters get the lock in the order in which they came. Claims with the same `share` hold it together.
    A hold is reentrant, can end on any thread, and lets one helper of its block in at a time.
    Waiters sleep, and only the first of them checks that the holder makes progress. A holder that is stuck may be
    waiting for one of the waiters, so those that can share the lock with it are let in out of turn. If there are
    none, one warning is logged, and all waiters go on without the lock, as they would on stock torch.
Assumes: `may_pass` is quick, waits for nothing, and gives the same answer on any thread.
Locks: the mutex guards the queue. lock_order.py has the order.
"""

from __future__ import annotations

from collections.abc import Callable

from torchfix_fx import events
from torchfix_fx.editing import AroundHook, HookRun, for_the_program
from torchfix_fx.isolation import blocks, frames, lock_order, progress
from torchfix_fx.isolation.blocks import Block
from torchfix_fx.log import warn_once
from torchfix_fx.native import allocate_lock, mutex, thread_id

POLL_SECONDS = 0.01  # How often the first waiter asks whether any waiter may pass.


def _never() -> bool:
    return False


def _always() -> bool:
    return True


class Lock:
    def __init__(
        self, name: str, purpose: str = "", insists: bool = False, lends_at_once: bool = True
    ) -> None:
        """`name` is from lock_order.py. A lock that `insists` only names a stuck holder, up to the time limit.

        Unless it `lends_at_once`, a holder's first helper waits until that holder stops working.
        """
        self.name, self.purpose = name, purpose or name
        self.insists, self.lends_at_once = insists, lends_at_once
        self.claims: list[Claim] = []  # In the order of arrival.
        self.first_waiter: Claim | None = None

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return Lock, (self.name, self.purpose)  # A guarded getter may be pickled by value.

    def hold(
        self, share: object = None, may_pass: Callable[[], bool] = _never, patch: str | None = None
    ) -> HookRun:
        """Hold it for a `with` block, unless the wait gives up. A claim that `may_pass` goes out of turn.

        Code that no hook contains names its `patch`, and then runs the block even if the lock has a fault.
        """
        return HookRun(self._holding(share, may_pass), patch)

    def around(self, share: object = None) -> Callable[[], AroundHook]:
        """A hook that holds it."""
        return lambda: self._holding(share, _never)

    def holders(self) -> list[Claim]:
        return [claim for claim in self.claims if claim.is_granted]

    def _holding(self, share: object, may_pass: Callable[[], bool]) -> AroundHook:
        if blocks.own(self):
            return None
        hold = _Hold(self, share)
        try:
            try:
                hold.take(may_pass)
                yield
            finally:
                hold.end()
        finally:
            hold.end()  # An interrupt may have cut the first short.

    def admit(self) -> None:
        """Wake those whose turn it is, and the first of the rest. The caller holds the mutex."""
        shares, first_waiter = {claim.share for claim in self.holders()}, None
        keeps_order = not any(claim.was_stuck for claim in self.holders())
        for claim in [claim for claim in self.claims if not claim.is_granted]:
            fits = not shares or (claim.share is not None and shares == {claim.share})
            if (fits and (first_waiter is None or not keeps_order)) or claim.may_pass():
                shares.add(claim.share)
                claim.is_granted = True
                claim.wake()
            elif first_waiter is None:
                first_waiter = claim
        former, self.first_waiter = self.first_waiter, first_waiter
        if first_waiter is not None and first_waiter is not former:
            first_waiter.wake()


class Claim:
    """One place in a lock's queue."""

    def __init__(self, lock: Lock, share: object = None, may_pass: Callable[[], bool] = _never) -> None:
        self.lock, self.share, self.may_pass, self.thread = lock, share, may_pass, thread_id()
        self.is_granted = self.is_released = self.was_stuck = False
        self._bell = allocate_lock()

    def acquire(self) -> None:
        with mutex:
            if not self.is_released:
                self.lock.claims.append(self)
                self.lock.admit()
            holders = self.lock.holders()
        if not self.is_granted and not self.is_released:
            self.wait(holders[-1].thread)

    def release(self) -> None:
        with mutex:
            self.is_granted, self.is_released = False, True
            if self in self.lock.claims:
                self.lock.claims.remove(self)
            self.wake()
            self.lock.admit()

    def wake(self) -> None:
        if self._bell.locked():
            self._bell.release()

    def wait(self, holder: int) -> None:
        lock, watch, gave_up = self.lock, progress.Watch(), False
        try:
            progress.waiting_for[self.thread] = lambda: [claim.thread for claim in lock.holders()]
            events.emit("wait-began", holder=holder, purpose=lock.purpose)
            while not self.is_granted and not self.is_released:
                # An exception that another thread sends to this one, as a timeout, comes out here.
                for_the_program(self._bell.acquire, timeout=POLL_SECONDS if lock.first_waiter is self else -1)
                if lock.first_waiter is self:
                    gave_up |= self._look_at_holder(watch)
        finally:
            progress.waiting_for.pop(self.thread, None)
            events.emit("wait-ended", gave_up=gave_up)

    def _look_at_holder(self, watch: progress.Watch) -> bool:
        """Returns whether it has taken the lock away."""
        lock = self.lock
        with mutex:
            lock.admit()
            holders = lock.holders()
        if self.is_granted or not holders or not watch.is_stuck(holders[-1], holders[-1].thread):
            return False
        with mutex:
            holders[-1].was_stuck = True
            lock.admit()
            if lock.holders() != holders:
                return False
        gives_up = not lock.insists or watch.is_hopeless()
        verb, name = "stopped waiting" if gives_up else "still waiting", frames.name_of(holders[-1].thread)
        warn_once(f"{verb} for another thread, {name!r}, which is stuck in {lock.purpose}.")
        if gives_up:
            with mutex:
                lock.claims = [claim for claim in lock.claims if claim not in holders]
                for claim in () if lock.insists else lock.claims:
                    claim.may_pass = _always
                lock.admit()
        return gives_up


class _Hold(Block):
    def __init__(self, lock: Lock, share: object) -> None:
        super().__init__({lock: share, lock.name: share})
        self.lock, self.claim = lock, Claim(lock, share)
        self.loan: Claim | None = None
        self.may_lend = lock.lends_at_once
        self.loans = Lock(lock.name, lock.purpose)  # Its helpers take turns here.

    def take(self, may_pass: Callable[[], bool]) -> None:
        lock_order.check(self.lock.name)
        lender: _Hold | None = blocks.helped(self.lock)
        self.begin()
        self.claim.may_pass = lambda: may_pass() or (lender is not None and lender.claim.is_granted)
        if lender is not None:
            progress.wait_while_parent_works(
                lender.claim.thread, lambda: lender.may_lend or not lender.values
            )
            lender.may_lend = True
            self.loan = Claim(lender.loans, self.claim.share, may_pass)
            self.loan.acquire()
        self.claim.acquire()

    def end(self) -> None:
        self.claim.release()
        if self.loan is not None:
            self.loan.release()
        super().end()
