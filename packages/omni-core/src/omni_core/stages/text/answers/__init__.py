"""Gives a language model's answers their structure: reasoning, tool calls and JSON."""
