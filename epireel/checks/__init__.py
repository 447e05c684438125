"""Faults and lags, measured in the data itself."""
