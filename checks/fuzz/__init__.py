"""Fuzzes the parsers under AddressSanitizer and UBSan, and runs the threaded kernels under ThreadSanitizer."""
