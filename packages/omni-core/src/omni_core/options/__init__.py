"""The options of a request. Each is declared once, with its type and its limits."""
