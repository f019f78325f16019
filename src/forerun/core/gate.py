"""Whether optional work is done: drafting at all, a round of a network, or a network's catching up.

Each kind of work has an account, which learns the tokens that the work gains and the seconds that it takes. A token is
worth the time in which decoding makes one. Work is done when it is expected to gain more than it takes. Work that is
expected to lose is still tried now and then, in case that has changed.
"""

from collections import deque
from statistics import median_low

_PROBING_SHARE = 0.004  # of the time, which each kind of work may lose. Three kinds keep within 2% with room to spare
_MEMORY = 1 - 1 / 32  # for each step, and for each piece of work
_GUESS_WEIGHT = 4  # units of promise that the first guess counts for
_TIMINGS = 5  # whose median counts, so that one cold or interrupted run cannot stop the next


class Account:
    """Work comes with a *promise*, to which its gain is about proportional, and a *size*, to which its time is."""

    def __init__(self, gain: float, cost: float = 0) -> None:
        """First guesses, in tokens: what a unit of promise gains, and what a unit of size costs."""
        self.gained, self.promised = gain * _GUESS_WEIGHT, float(_GUESS_WEIGHT)
        self.first_cost = cost
        self.timings = deque[float](maxlen=_TIMINGS)  # seconds for a unit of size
        self.last_done = 0.0  # by the gate's clock


class Gate:
    def __init__(self, *, always_open: bool = False) -> None:
        self._always_open = always_open
        self._clock = 0.0  # the seconds of all steps so far
        self.judged_seconds = 0.0  # of all the work in all accounts
        self._seconds = self._tokens = 1e-9  # of the recent steps

    def record_step(self, tokens: float, seconds: float) -> None:
        self._clock += seconds
        self._tokens, self._seconds = _MEMORY * self._tokens + tokens, _MEMORY * self._seconds + seconds

    def surplus(self, account: Account, promise: float, size: float) -> float:
        """The tokens that the work is expected to gain, less those that decoding would make in its time."""
        costs = [seconds * self._tokens / self._seconds for seconds in account.timings]
        cost = median_low(costs if len(costs) > 1 else [*costs, account.first_cost])
        return promise * account.gained / account.promised - size * cost

    def admits(self, account: Account, promise: float, size: float, *, may_probe: bool = True) -> bool:
        idle_tokens = may_probe * (self._clock - account.last_done) * self._tokens / self._seconds
        return self._always_open or self.surplus(account, promise, size) >= -_PROBING_SHARE * idle_tokens

    def record(self, account: Account, promise: float, size: float, tokens: float, seconds: float) -> None:
        """The work has been done. It gained `tokens`, and took `seconds`."""
        if account.timings and self.surplus(account, promise, size) < 0:
            # Probes are rare, so a single quick one must be able to open the gate.
            account.timings = deque([median_low(account.timings)], _TIMINGS)
        account.gained = _MEMORY * account.gained + tokens
        account.promised = _MEMORY * account.promised + max(promise, 1e-6)
        account.timings.append(seconds / size)
        account.last_done = self._clock
        self.judged_seconds += seconds
