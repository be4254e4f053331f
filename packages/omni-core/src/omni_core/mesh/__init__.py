"""The processes that run one model together."""
