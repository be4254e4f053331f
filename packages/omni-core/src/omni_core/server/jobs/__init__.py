"""Keeps video jobs in a store on disk, and works through them in the background."""
