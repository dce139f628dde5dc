"""Connections between Scaler's processes: framing, authentication, encryption, admission and retries."""
