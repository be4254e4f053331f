"""Resolves flags, arguments, variables, deploy files and defaults into typed settings."""
