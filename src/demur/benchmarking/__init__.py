"""Uncertainty methods under shift: the methods, their measures and their report."""
