"""Converts a result to what people use: masks, cutouts, overlays, polygons and GeoTIFFs.

The HTTP workers run this code, so it doesn't import PyTorch.
"""
