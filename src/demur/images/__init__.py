"""Decoding, boxes, crops, masks and slides."""
