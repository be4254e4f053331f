"""One schema and one resolver for settings."""
