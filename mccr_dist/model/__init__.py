"""Encoders, the back-door adjustment and the losses. Nothing here knows of DGL, Ray or files."""
