"""How much of its memory a worker has given back, and which change is due next. No I/O."""

from readiness.records import Intent, MemoryReport, MemoryState

_RETRY_MILLISECONDS = 1000


class Memory:
    def __init__(self, obstacle: str | None) -> None:
        """`obstacle` says why the backend can't give memory back, if it can't."""
        self.error: str | None = None  # why the last change failed
        self._obstacle = obstacle
        self._state = MemoryState.AWAKE
        self._target: MemoryState | None = None  # of the change under way
        self._tried_epoch = 0
        self._failed_epoch = 0
        self._retry_at = 0  # by Redis's clock; 0 until the first read after a failure
        self._may_retry = False
        self._release_failed = False

    @property
    def state(self) -> MemoryState:
        """Memory counts as gone from the start of its release until the end of its return."""
        return max(self._state, self._target or MemoryState.AWAKE)

    def wanted(self, intent: Intent) -> MemoryState:
        return MemoryState.AWAKE if self._obstacle else intent.memory

    def next_state(self, intent: Intent) -> MemoryState | None:
        wanted = self.wanted(intent)
        if not self.error and wanted == self._state:
            return None
        if self.has_failed_at(intent) and not self._may_retry:
            return None
        # The weights come back by themselves, so that they are usable even if the pool won't fit.
        # But a pool that can't be freed must not stand in the way of a wake.
        if wanted < MemoryState.NO_KV_CACHE < self._state and not self._release_failed:
            return MemoryState.NO_KV_CACHE
        return wanted

    def has_failed_at(self, intent: Intent) -> bool:
        return self.error is not None and self._failed_epoch >= intent.pause_epoch

    def note_time(self, now: int) -> bool:
        """Returns whether a failed change is due again."""
        if not self.error:
            return False
        self._retry_at = self._retry_at or now + _RETRY_MILLISECONDS
        self._may_retry = now >= self._retry_at
        return self._may_retry

    def begin_change(self, target: MemoryState, intent: Intent) -> None:
        self._target = target
        self._tried_epoch = intent.pause_epoch

    def end_change(self, error: str | None) -> None:
        assert self._target is not None
        self._release_failed = error is not None and self._target >= self._state
        self._state = self.state if error else self._target
        self._target = None
        self.error = error
        self._failed_epoch = self._tried_epoch if error else 0
        self._retry_at = 0
        self._may_retry = False

    def doubt(self, cause: str) -> None:
        """The last change may have been undone, so it is due again."""
        if self._state:
            self.error = cause
            self._failed_epoch = 0

    def report(self) -> MemoryReport:
        return MemoryReport(
            state=int(self._state),
            error=self.error,
            failed_epoch=self._failed_epoch,
            obstacle=self._obstacle,
        )
