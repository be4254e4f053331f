"""Live voice, in the events of OpenAI's Realtime API."""
