"""Forecasting from a table."""
