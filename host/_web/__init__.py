"""The HTTP interface, the timeline, and a viewer's orders to a run."""
