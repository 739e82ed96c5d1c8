"""The nodes of the built-in sources and operators, one module for each family."""
