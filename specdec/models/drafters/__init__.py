"""The networks that draft."""
