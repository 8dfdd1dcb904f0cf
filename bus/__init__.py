"""Events, envelopes, subscriptions and the journal.

Names outside `__all__` are for the kernel and the host, and may change.
"""

from ._bus import Bus as Bus
from ._bus import Feed as Feed
from ._codec import canonical as canonical
from ._codec import decode, encode
from ._codec import dumps as dumps
from ._database import JournalError
from ._journal import Journal as Journal
from ._mailbox import Mailbox as Mailbox
from ._mailbox import Signal as Signal
from ._messages import (
    CallFinished,
    CallStarted,
    CallStatus,
    Envelope,
    Event,
    EventsMissed,
    Message,
    RunFinished,
    RunStarted,
    SubscriberFailed,
    UnknownEvent,
)
from ._messages import RunStatus as RunStatus
from ._readers import BusReader as BusReader
from ._readers import FeedReader as FeedReader
from ._records import CallRecord, RunRecord, read_journal
from ._records import Records as Records

__all__ = [
    "CallFinished",
    "CallRecord",
    "CallStarted",
    "CallStatus",
    "Envelope",
    "Event",
    "EventsMissed",
    "JournalError",
    "Message",
    "RunFinished",
    "RunRecord",
    "RunStarted",
    "SubscriberFailed",
    "UnknownEvent",
    "decode",
    "encode",
    "read_journal",
]
