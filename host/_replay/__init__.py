"""Playing a recorded run again: replay, resume, fork and export."""
