"""Adds trees to the margins of dense rows with compiled code, several times as fast as XGBoost."""
