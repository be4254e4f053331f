"""Translates HTTP and WebSocket messages to and from the runtime's requests and chunks."""
