"""What the door works out from a request or a reply. For a large one, it does that in a thread."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cellbus.bus import BlobStore, Reference, digest, encode, refer, stated

from ._request import Request, snapshot

Keep = Callable[[bytes], Reference]


class Body(NamedTuple):
    request: Request[Any]  # A copy.
    digest: str
    encoded: Any  # None if there is no journal.


def body_of(
    request: Request[Any], journaled: bool, keep: Keep = refer, large: bool = False
) -> Body:
    request = snapshot(request)
    fields = stated(request)
    key = digest(request.__type_name__, fields, keep, large=large)
    return Body(request, key, encode(fields, keep=keep) if journaled else None)


def keeper(store: BlobStore | None, run_id: str) -> Keep:
    """It hashes and stores the same bytes only once. It blocks."""
    known: dict[int, tuple[bytes, Reference]] = {}  # Holding the bytes keeps their id theirs.

    def keep(data: bytes) -> Reference:
        if id(data) not in known:
            reference = refer(data)
            if store is not None:
                reference = Reference(store.add(run_id, reference.blob))
            known[id(data)] = data, reference
        return known[id(data)][1]

    return keep
