"""Builds the package in each way that users get it, and tries each in an empty environment outside the checkout."""
