"""The stage for image-text-to-text models, which answer about pictures."""
