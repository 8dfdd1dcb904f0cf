"""Handlers in another process: one protocol, which `isolated` carries on a socket and `redis` on Redis."""
