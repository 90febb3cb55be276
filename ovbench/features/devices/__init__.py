"""The devices, and how far a run is from what they can do."""
