"""The two programs that use IBM Spectrum Symphony's `soamapi`: `driver` for the Butler, and `service` on the grid.

IBM builds `soamapi` for few Python versions, which may exclude Scaler's. Each program is therefore standalone, imports
nothing from Scaler, and is compatible with Python 3.6.
"""
