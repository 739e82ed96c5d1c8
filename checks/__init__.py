"""Checks that take too long for CI. Each has a target in the Makefile."""
