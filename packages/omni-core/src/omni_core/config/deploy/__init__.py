"""Deploy files: one schema, one resolver."""
