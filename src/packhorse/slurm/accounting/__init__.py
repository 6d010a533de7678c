"""What the accounting commands share."""
