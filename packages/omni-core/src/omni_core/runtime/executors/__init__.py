"""The places where a replica can run: this process, a worker process, or a Ray actor."""
