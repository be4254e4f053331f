"""The ways in which large chunks travel between stages."""
