"""What the steps of a training run say."""
