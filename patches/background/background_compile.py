"""Makes every torch.compile of the process compile in the background, those inside libraries too.

Symptom: a request with a new shape waits for its compile, in code that can't be changed to `compile_in_background`.
Cause: Dynamo compiles in the call.
Upstream: torch's own asynchronous mode leaves the trace in the call.
Remove: with background-worker.
"""

from torchfix_fx.editing import Edits, Target
from torchfix_fx.patches.background import background_worker


def apply(edits: Edits) -> None:
    edits.set(background_worker, "takes_every_compile", True)


TARGETS = [Target(f"{background_worker.CONVERT}:CatchErrorsWrapper.__init__", "self, callback, hooks")]
