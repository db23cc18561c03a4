"""Quantized checkpoints. 4-bit matrices can stay packed, and the others are unpacked as they load."""
