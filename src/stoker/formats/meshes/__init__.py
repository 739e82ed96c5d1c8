"""Meshes. Each format has a module that reads its header, and native code reads the numbers."""
