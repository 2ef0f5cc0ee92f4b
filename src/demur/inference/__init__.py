"""The one predict path: views, logits, pooling, probability, tier."""
