"""The scikit-learn estimators: ``api`` has the public classes, and ``_base`` what they share."""
