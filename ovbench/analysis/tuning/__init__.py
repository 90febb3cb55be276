"""What a search for the best settings has shown, what it should try next, and its verdict."""
