"""Decode pictures and cines, and cut crops from them."""
