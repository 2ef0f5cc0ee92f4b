"""The one path from views to pooled logits, and the store of features."""
