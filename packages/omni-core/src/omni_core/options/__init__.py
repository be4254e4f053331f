"""The options of a request. Each is declared once, with its type, limits and description.

Stages validate requests with these models. The command line's flags, the server's request bodies
and the manual's tables are derived from them.
"""
