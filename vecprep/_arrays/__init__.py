"""What a batch is: its types, checks and nesting, `out` arguments, and the layout of images."""
