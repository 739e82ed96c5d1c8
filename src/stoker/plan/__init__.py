"""A pipeline as frozen data: the contract of a node, the passes that rewrite nodes, and their display."""
