"""Configuration: its files, trust, the standard plugins, and loading what it names."""
