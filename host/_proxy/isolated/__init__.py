"""Running an unchanged plugin in a confined process: `proxy` in the host, and `guest` in there."""
