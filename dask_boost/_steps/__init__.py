"""The steps of a fit, one in each module.

A module starts with the function that the client calls. Functions named ``*_task``, and those
below them, run on the workers.
"""
