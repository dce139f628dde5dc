"""Decides when to request worker groups from Butlers, and when to release them."""
