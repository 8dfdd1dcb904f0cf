"""Events, envelopes, subscriptions and the journal.

Names outside `__all__` are for the kernel and the host, and may change.
"""

from ._blobs import Blob, RunFiles
from ._blobs import BlobStore as BlobStore
from ._bus import Bus as Bus
from ._bus import Feed as Feed
from ._codec import decode, encode
from ._codec import digest as digest
from ._codec import refer as refer
from ._codec import stated as stated
from ._journal.database import Entry as Entry
from ._journal.database import JournalError
from ._journal.exports import export_lines as export_lines
from ._journal.live import Journal as Journal
from ._journal.live import as_envelope as as_envelope
from ._journal.records import CallRecord, RunRecord, read_journal
from ._journal.records import Records as Records
from ._journal.sharing import Sharer as Sharer
from ._journal.sharing import restore as restore
from ._journal.writer import Writer as Writer
from ._json import Finder as Finder
from ._json import Reference as Reference
from ._json import dumps as dumps
from ._large import is_large, json_pieces
from ._mailbox import Mailbox as Mailbox
from ._mailbox import Signal as Signal
from ._messages import RELEASE as RELEASE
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
from ._tables import Table

__all__ = [
    "Blob",
    "CallFinished",
    "CallRecord",
    "CallStarted",
    "CallStatus",
    "Envelope",
    "Event",
    "EventsMissed",
    "JournalError",
    "Message",
    "RunFiles",
    "RunFinished",
    "RunRecord",
    "RunResumed",
    "RunStarted",
    "SubscriberFailed",
    "Table",
    "UnknownEvent",
    "decode",
    "encode",
    "is_large",
    "json_pieces",
    "read_journal",
]
