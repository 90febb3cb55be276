"""From a plan to stored trials."""
