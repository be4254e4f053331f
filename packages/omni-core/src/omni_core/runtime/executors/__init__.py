"""Runs a replica in one of three places: this process, a worker process, or a Ray actor."""
