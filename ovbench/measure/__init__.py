"""What happens around one generation inside the worker."""
