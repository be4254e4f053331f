"""Where a model's weights live, and the LoRAs that edit them."""
