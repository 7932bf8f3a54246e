"""The same cases, run on vecprep and on its peers."""
