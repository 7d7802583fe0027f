"""Other tools' checkpoint formats: one reader for each, and the exporter."""
