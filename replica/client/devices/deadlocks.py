"""Detects deadlocks between the client and its replicas, which the coordinator cannot see."""

from __future__ import annotations

from concurrent.futures import Future

from replica.client.session import Results, Session
from replica.protocol import messages
from replica.protocol.messages import DeviceState
from transport.threads import other_user_thread_exists

CHECK_SECONDS = 0.5
ADVICE = (
    "No other thread could end the wait. Start runs with execute_async before feeding them, and "
    "read their outputs as they come"
)

_REPORTS_FOR_PROOF = 3  # as in the coordinator's proof


class ClientDeadlockDetector:
    """Serves a thread that has stalled in a wait with no timeout.

    It is deadlocked if no other thread can act, no run can time out, and several status reports in
    a row show every device idle or stuck in the same place.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._report: Future[Results] | None = None
        self._state: object = None
        self._equal_reports = 0

    def is_proved(self) -> bool:
        """Reads the last report and asks for another. It never waits, so call it repeatedly."""
        session, report = self._session, self._report
        if session.timed_runs or other_user_thread_exists():
            self._state, self._equal_reports, self._report = None, 0, None
        elif report is None or report.done():
            if report:
                self._record(report.result())
            self._report = session.ask(messages.GetStatus)
        return self._equal_reports >= _REPORTS_FOR_PROOF

    def _record(self, activities: Results) -> None:
        is_still = all(
            activity.stuck or activity.state is DeviceState.IDLE for activity in activities
        )
        state = activities, self._session.open_requests
        self._equal_reports = self._equal_reports + 1 if is_still and state == self._state else 1
        self._state = state if is_still else None
