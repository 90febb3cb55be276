"""What the pipelines share whose trial is a plain call, and no generation."""
