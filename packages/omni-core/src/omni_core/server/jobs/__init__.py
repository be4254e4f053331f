"""Video jobs: the store that keeps them, and the runner that works through them."""
