"""Measures models and layers beside torch, for the command line and the scripts in bench/."""
