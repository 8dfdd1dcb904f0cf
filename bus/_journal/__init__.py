"""The journal. Only this package knows its tables."""
