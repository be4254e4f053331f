"""Finding, downloading, checking and loading models."""
