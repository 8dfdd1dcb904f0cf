"""Events, envelopes, subscriptions and the journal.

Names outside `__all__` are for the kernel and the host, and may change.
"""

from ._bus import Bus as Bus
from ._bus import Feed as Feed
from ._codec import decode, encode
from ._codec import digest as digest
from ._codec import dumps as dumps
from ._codec import stated as stated
from ._database import Entry as Entry
from ._database import JournalError
from ._exports import export_lines as export_lines
from ._journal import Journal as Journal
from ._journal import as_envelope as as_envelope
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
    RunResumed,
    RunStarted,
    SubscriberFailed,
    UnknownEvent,
)
from ._messages import RunStatus as RunStatus
from ._messages import event_line as event_line
from ._readers import BusReader as BusReader
from ._readers import FeedReader as FeedReader
from ._records import CallRecord, RunRecord, read_journal
from ._records import Records as Records
from ._sharing import Sharer as Sharer
from ._sharing import restore as restore
from ._writer import Writer as Writer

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
    "RunResumed",
    "RunStarted",
    "SubscriberFailed",
    "UnknownEvent",
    "decode",
    "encode",
    "read_journal",
]
