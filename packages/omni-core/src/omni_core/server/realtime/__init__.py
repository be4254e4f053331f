"""Serves live voice sessions, in the events of OpenAI's Realtime API."""
