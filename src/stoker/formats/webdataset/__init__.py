"""WebDataset: tar archives in which neighbouring files with one stem make a sample."""
