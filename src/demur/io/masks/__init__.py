"""Find masks, and turn them into boxes."""
