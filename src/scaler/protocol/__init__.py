"""The messages that Scaler's processes exchange, their limits and their encoding."""
