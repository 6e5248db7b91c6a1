"""`run` puts this folder on PYTHONPATH, so every module in it can be imported by the user's program. Add none."""
