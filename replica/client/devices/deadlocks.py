"""Proves that the client and its replicas wait for each other, which the coordinator cannot."""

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

_EQUAL_SURVEYS = 3  # as in the coordinator's proof


class ClientDeadlock:
    """For a thread that has stalled in a wait with no timeout."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._survey: Future[Results] | None = None
        self._state: object = None
        self._equal_surveys = 0

    def is_proved(self) -> bool:
        """Looks at the last survey and asks for another. It never waits, so call it repeatedly."""
        session, survey = self._session, self._survey
        if session.timed_runs or other_user_thread_exists():
            self._state, self._equal_surveys, self._survey = None, 0, None
        elif survey is None or survey.done():
            if survey:
                self._record(survey.result())
            self._survey = session.ask(messages.GetStatus)
        return self._equal_surveys >= _EQUAL_SURVEYS

    def _record(self, activities: Results) -> None:
        is_still = all(
            activity.stuck or activity.state is DeviceState.IDLE for activity in activities
        )
        state = activities, self._session.open_requests
        self._equal_surveys = self._equal_surveys + 1 if is_still and state == self._state else 1
        self._state = state if is_still else None
