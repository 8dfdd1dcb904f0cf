"""Cells and handlers on other machines, over Redis Streams. docs/scaling.md has the protocol.

`wire`, `lines` and `connection` serve both ends. A host has `dispatch`, `handlers` and `sessions`,
and a remote worker has `worker` and `session_host`.
"""
