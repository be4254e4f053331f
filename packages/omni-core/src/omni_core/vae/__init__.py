"""What the core knows about VAEs."""
