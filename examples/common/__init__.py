"""What the Procgen examples share: everything but the losses and the order of the work."""
