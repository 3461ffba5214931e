"""What every op shares: back-end dispatch, argument validation, and kernel compilation and launch."""
